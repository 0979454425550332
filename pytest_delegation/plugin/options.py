"""Declare the flags and ini keys, and read them into `Options`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import pytest

from ..api.keys import NUMERICS, parse_keys
from ..backends import TARGET_NAMES
from ..records.errors import DelegationSetupError, require_known
from ..records.settings import DEFAULT_TIMEOUT, Inquiry, Settings, valid_timeout
from ..report.files import REPORT_FORMATS, require_apart, require_writable_folder
from .baseline.comparison import Baseline, open_baseline

# pytest has had the type "float" since 8.4.
_NUMBER = "float" if pytest.version_tuple >= (8, 4) else "string"
# And unions of types since 9.2.
_NUMBER_OR_WORD = float | str if pytest.version_tuple >= (9, 2) else "string"
_INI_KEYS: dict[str, tuple[Any, str]] = {
    "delegation_target": ("args", "default targets of the fully_delegated marker"),
    "delegation_layouts": ("args", "default input layouts"),
    "delegation_numerics": ("string", "default way to compare numbers: host, fvp or off"),
    "delegation_tolerance": (_NUMBER, "default largest difference, in quantization steps"),
    "delegation_min_sqnr": (_NUMBER_OR_WORD, "default least dB, quantized against float, or off"),
    "delegation_baseline": ("string", "the baseline file, than which no case may be worse"),
    "delegation_max_regression": (_NUMBER, "default percent by which a figure may be worse"),
    "delegation_strict": ("bool", "fail a case that has a warning, and a run that checks nothing"),
    "delegation_fixes": ("string", "try fixes for a failure: on (the default) or off"),
    "delegation_timeout": (_NUMBER, "seconds that one call of Vela or a runner may take"),
    "delegation_fvp": ("string", "the Corstone FVP executable, or the folder that holds it"),
    "delegation_fvp_runner": ("linelist", "runner ELFs, as lines of target=path"),
}
_ON_OFF = ("on", "off")
_NUMBER_KEYS = ("_tolerance", "_timeout", "_min_sqnr", "_max_regression")


@dataclass(frozen=True, kw_only=True)
class Options:
    settings: Settings
    # Marker keys with their values from the ini file, parsed.
    marker_defaults: Mapping[str, Any]
    numerics_override: str | None
    # Empty unless the run is narrowed.
    only_layouts: tuple[str, ...]
    artifacts: Path | None
    strict: bool
    inquiry: Inquiry
    terminal_report: bool
    report_files: Mapping[str, Path]
    baseline: Baseline | None


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("delegation", "ExecuTorch delegation checks").addoption
    add("--delegation-report", action="store_true", help="print a matrix and each failure once")
    for name in REPORT_FORMATS:
        add(f"--delegation-{name}", metavar="PATH", help=f"write the {name} report")
    add("--delegation-baseline", metavar="PATH", help=_INI_KEYS["delegation_baseline"][1])
    add("--delegation-update-baseline", action="store_true", help="record this run's passes in it")
    add("--delegation-layouts", metavar="A,B", help="run only these of each test's layouts")
    add("--delegation-numerics", choices=NUMERICS, help="override the marker's numerics")
    add("--delegation-strict", action="store_true", help=_INI_KEYS["delegation_strict"][1])
    add("--delegation-fixes", choices=_ON_OFF, help=_INI_KEYS["delegation_fixes"][1])
    shrink = "cut a failing model down to the fewest ops that fail alike"
    add("--delegation-shrink", action="store_true", help=shrink)
    add("--delegation-fvp", metavar="PATH", help="the Corstone FVP (default: its name on PATH)")
    add("--delegation-fvp-runner", metavar="PATH", help="the semihosting runner ELF")
    add("--delegation-artifacts", metavar="DIR", help="keep each case's .pte, graphs and logs")
    add("--delegation-no-cache", action="store_true", help="lower every case in full")
    for key, (kind, description) in _INI_KEYS.items():
        parser.addini(key, description, type=kind, default=None)


def read_options(config: pytest.Config) -> Options:
    for key in unknown_ini_keys(config):
        if _is_meant_for_us(key):
            require_known("ini key", key, _INI_KEYS)
    ini = {key.removeprefix("delegation_"): _read_ini(config, key) for key in _INI_KEYS}
    home = config.inipath.parent if config.inipath else config.invocation_params.dir

    def flag_path(name: str) -> Path | None:
        value = config.getoption(f"--delegation-{name}")
        if value == "":
            raise DelegationSetupError(f"--delegation-{name} needs a path.")
        return None if value is None else _path(config.invocation_params.dir, value)

    timeout = DEFAULT_TIMEOUT if ini["timeout"] in (None, "") else ini["timeout"]
    settings = Settings(
        timeout=valid_timeout("delegation_timeout", timeout),
        fvp=flag_path("fvp") or (_path(home, ini["fvp"]) if ini["fvp"] else None),
        fvp_runners=dict(_runner(home, line) for line in ini["fvp_runner"] or ()),
        fvp_runner_override=flag_path("fvp-runner"),
        use_cache=not config.getoption("--delegation-no-cache"),
    )
    report_files = {name: path for name in REPORT_FORMATS if (path := flag_path(name))}
    baseline = flag_path("baseline") or (_path(home, ini["baseline"]) if ini["baseline"] else None)
    fixes = require_known("value of delegation_fixes", ini["fixes"] or "on", _ON_OFF)
    inquiry = Inquiry(
        fixes=(config.getoption("--delegation-fixes") or fixes) == "on",
        shrink=config.getoption("--delegation-shrink"),
    )
    return Options(
        settings=settings,
        marker_defaults=_marker_defaults(ini),
        numerics_override=config.getoption("--delegation-numerics"),
        only_layouts=_only_layouts(config.getoption("--delegation-layouts")),
        artifacts=flag_path("artifacts"),
        strict=bool(config.getoption("--delegation-strict") or ini["strict"]),
        inquiry=inquiry,
        terminal_report=config.getoption("--delegation-report"),
        report_files=report_files,
        baseline=_baseline(config, baseline, report_files),
    )


def _only_layouts(names: str | None) -> tuple[str, ...]:
    if names is None:
        return ()
    try:
        return tuple(parse_keys({"layouts": _split(names)})["layouts"])
    except DelegationSetupError as error:
        raise DelegationSetupError(f"In --delegation-layouts: {error}") from None


def _split(names: str) -> list[str]:
    return names.replace(",", " ").split()


def _baseline(
    config: pytest.Config, path: Path | None, report_files: Mapping[str, Path]
) -> Baseline | None:
    updating = config.getoption("--delegation-update-baseline")
    if path is None and updating:
        raise DelegationSetupError(
            "--delegation-update-baseline needs a file: add --delegation-baseline=PATH, "
            "or set delegation_baseline in the ini file."
        )
    if path is None or config.getoption("help"):
        return None
    require_apart(report_files, [path], "--delegation-")
    baseline = open_baseline(config, path, updating=updating)
    if updating:
        # The folder, because the new file is written beside the old one.
        require_writable_folder(path.resolve().parent, "--delegation-baseline")
    return baseline


def early_report_files(config: pytest.Config) -> dict[str, Path]:
    """What the flags ask for, before pytest has loaded a conftest.py or parsed all arguments."""
    given = vars(config.known_args_namespace)
    if given.get("help") or given.get("version"):
        return {}
    paths = {name: given.get(f"delegation_{name}") for name in REPORT_FORMATS}
    return {name: _path(config.invocation_params.dir, path) for name, path in paths.items() if path}


def unknown_ini_keys(config: pytest.Config) -> list[str]:
    # pytest 8 does not count those that are given with -o.
    overridden = {pair.partition("=")[0] for pair in config.getoption("override_ini") or ()}
    return sorted({*config._get_unknown_ini_keys(), *(overridden - _INI_KEYS.keys())})


def _is_meant_for_us(key: str) -> bool:
    beginning = key.lower()[: len("delegation")]
    return bool(get_close_matches(beginning, ["delegation"], cutoff=0.85))


def _read_ini(config: pytest.Config, key: str) -> Any:
    try:
        value = config.getini(key)
        is_number = key.endswith(_NUMBER_KEYS) and value != "off"
        return float(value) if value and is_number else value
    except (TypeError, ValueError, pytest.UsageError) as error:
        # An empty value means the default. pytest shows it only in its complaint about the type.
        if str(error).endswith(" ''"):
            return None
        raise DelegationSetupError(f"Bad value for the ini key {key}: {error}") from None


def _marker_defaults(ini: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key in ("target", "layouts", "numerics", "tolerance", "min_sqnr", "max_regression"):
        value = ini[key]
        if isinstance(value, list):
            value = _split(" ".join(value))
        if value not in (None, "", []):
            try:
                defaults |= parse_keys({key: value})
            except DelegationSetupError as error:
                raise DelegationSetupError(f"In the ini key delegation_{key}: {error}") from None
    return defaults


def _runner(home: Path, line: str) -> tuple[str, Path]:
    target, _, path = (part.strip() for part in line.partition("="))
    if not path:
        raise DelegationSetupError(f"delegation_fvp_runner needs lines of target=path: {line!r}.")
    if not target.startswith(tuple(f"{name}-" for name in TARGET_NAMES)):
        require_known("target in delegation_fvp_runner", target, TARGET_NAMES)
    return target, _path(home, path)


def _path(base: Path, text: str) -> Path:
    return base / os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on "~x")
