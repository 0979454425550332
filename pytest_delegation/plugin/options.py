"""Declare the table's flags and ini keys to pytest, and read them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from ..backends import TARGET_NAMES, resolve_targets
from ..errors import DelegationSetupError, require_known
from ..options import (
    FLAG,
    INI,
    REPORT_FORMATS,
    Options,
    add_flags,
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
