"""The flags, ini keys and marker keys of a pytest run, and the cases that they make."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from ..backends import TARGET_NAMES, resolve_targets
from ..build.case import Case, cases_of
from ..core.errors import DelegationSetupError, require_known
from ..core.options import (
    FLAG,
    INI,
    MARKER,
    REPORT_FORMATS,
    Options,
    add_flags,
    checked_keys,
    options_in,
    read_flags,
    read_typed,
    spelled,
)

_INI_TYPES: dict[str, Any] = {
    "word": "string",
    "list": "args",
    "lines": "linelist",
    "switch": "bool",
    # pytest has had the type "float" since 8.4, and unions of types since 9.2.
    "number": "float" if pytest.version_tuple >= (8, 4) else "string",
    "number or word": float | str if pytest.version_tuple >= (9, 2) else "string",
}
_INI_KEYS = [spelled(name, INI) for name in options_in(INI)]


@dataclass(frozen=True)
class RunOptions:
    """What the ini file and the flags say. A marker beats the first, and not the second."""

    ini: Mapping[str, Any]
    flags: Mapping[str, Any]

    def with_marker(self, keys: Mapping[str, Any]) -> Options:
        return Options().updated({**self.ini, **keys, **self.flags})

    @cached_property
    def unmarked(self) -> Options:
        return self.with_marker({})


def add_options(parser: pytest.Parser) -> None:
    add_flags(parser.getgroup("delegation", "ExecuTorch delegation checks").addoption, FLAG)
    for name, option in options_in(INI).items():
        parser.addini(
            spelled(name, INI), option.help, type=_INI_TYPES[option.kind.form], default=None
        )


def read_options(config: pytest.Config) -> RunOptions:
    for key in unknown_ini_keys(config):
        if _is_meant_for_us(key):
            require_known("ini key", key, _INI_KEYS)
    ini = {
        name: read_typed(name, given, INI)
        for name in options_in(INI)
        # An empty value means the default.
        if (given := _read_ini(config, spelled(name, INI))) not in (None, "", [])
    }
    _require_known_targets(ini)
    here = config.invocation_params.dir
    home = config.inipath.parent if config.inipath else here
    flags = read_flags(vars(config.option), FLAG)
    return RunOptions(_with_paths_from(home, ini), _with_paths_from(here, flags))


def early_report_files(config: pytest.Config) -> dict[str, Path]:
    """What the flags ask for, before pytest has loaded a conftest.py or parsed all arguments."""
    given = vars(config.known_args_namespace)
    if given.get("help") or given.get("version"):
        return {}
    paths = {
        name: Path(path) for name in REPORT_FORMATS if (path := given.get(f"delegation_{name}"))
    }
    return dict(_with_paths_from(config.invocation_params.dir, paths))


def unknown_ini_keys(config: pytest.Config) -> list[str]:
    # pytest 8 does not count those that are given with -o.
    overridden = {pair.partition("=")[0] for pair in config.getoption("override_ini") or ()}
    return sorted({*config._get_unknown_ini_keys(), *overridden.difference(_INI_KEYS)})


def _is_meant_for_us(key: str) -> bool:
    beginning = key.lower()[: len("delegation")]
    return bool(get_close_matches(beginning, ["delegation"], cutoff=0.85))


def _read_ini(config: pytest.Config, key: str) -> Any:
    try:
        return config.getini(key)
    except (TypeError, ValueError, pytest.UsageError) as error:
        # pytest shows an empty value only in its complaint about the type.
        if str(error).endswith(" ''"):
            return None
        raise DelegationSetupError(f"Bad value for the ini key {key}: {error}") from None


def _require_known_targets(ini: Mapping[str, Any]) -> None:
    try:
        resolve_targets(ini.get("target", ()))
    except DelegationSetupError as error:
        raise DelegationSetupError(f"In the ini key delegation_target: {error}") from None
    for target in ini.get("fvp_runners", ()):
        # A board's id begins with the name of its NPU.
        if not target.startswith(tuple(f"{name}-" for name in TARGET_NAMES)):
            require_known("target in delegation_fvp_runner", target, TARGET_NAMES)


def _with_paths_from(base: Path, value: Any) -> Any:
    """Make each path in these values absolute."""
    if isinstance(value, dict):
        return {key: _with_paths_from(base, each) for key, each in value.items()}
    # Path.expanduser would raise for the home of an unknown user.
    return base / os.path.expanduser(value) if isinstance(value, Path) else value  # noqa: PTH111


# Merge a test's markers with the ini keys and the flags, into its cases.


MARKER_NAME = "fully_delegated"
MARKER_HELP = (
    f"{MARKER_NAME}({', '.join(f'{key}=' for key in options_in(MARKER))}): "
    "fail unless the model runs wholly and correctly on the target"
)


CASE_PARAMETER = "_delegation_case"


@dataclass(frozen=True)
class CaseParameter:
    """The value of `CASE_PARAMETER`: this item's case, and the ids of all cases of its test."""

    case: Case
    all_ids: frozenset[str]


def case_parameter(item: pytest.Item) -> CaseParameter | None:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get(CASE_PARAMETER)


def marked_keys(marks: Sequence[pytest.Mark]) -> dict[str, Any]:
    """The keys that the markers give. `marks` go from the nearest, which wins, to the outermost."""
    layers = [_keys_of(mark) for mark in marks]
    return {key: value for layer in reversed(layers) for key, value in layer.items()}


def read_markers(marks: Sequence[pytest.Mark], run: RunOptions) -> list[Case]:
    """The test's cases. There are none if it is not to be checked."""
    keys = marked_keys(marks)
    options = run.with_marker(keys)
    if not marks or not options.enabled:
        return []
    if not options.target:
        raise DelegationSetupError(
            f'{MARKER_NAME} needs a target: write target="ethos-u55-128", '
            "or set delegation_target in the ini file."
        )
    # The flag and the ini key speak for the whole run, so they must suit every target.
    is_run_wide = "numerics" in run.flags or "numerics" not in keys
    cases = cases_of(options, host_if_need_be=is_run_wide)
    return _narrowed(cases, options.only_layouts) if options.only_layouts else cases


def _narrowed(cases: list[Case], layouts: Sequence[str]) -> list[Case]:
    """A target with none of these keeps its first layout, so that no model goes unchecked."""
    kept: list[Case] = []
    for _, group in groupby(cases, key=lambda case: case.target):
        of_target = list(group)
        kept += [case for case in of_target if case.layout in layouts] or of_target[:1]
    return kept


def _keys_of(mark: pytest.Mark) -> dict[str, Any]:
    if len(mark.args) + ("target" in mark.kwargs) > 1:
        raise DelegationSetupError(
            f'Give {MARKER_NAME} its targets once, as a list: target=["a", "b"].'
        )
    keys = {"target": mark.args[0], **mark.kwargs} if mark.args else mark.kwargs
    for key in keys:
        require_known("marker key", key, options_in(MARKER))
    return checked_keys(keys)
