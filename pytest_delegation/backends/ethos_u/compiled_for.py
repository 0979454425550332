"""The board that a delegate was compiled for, as its compile specs record it."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .board import EthosU

# By a flag's name, its value. A switch has an empty one.
Flags = dict[str, str]

# They change what Vela prints, and not what it compiles.
_REPORTING_FLAGS = ("--verbose-", "--show-", "--timing", "--enable-debug-db")


def parse_flags(command: str) -> Flags:
    # Only cut before a flag, because a path may hold spaces.
    flags = (re.split("[= ]", flag.strip(), maxsplit=1) for flag in re.split(" (?=--)", command))
    return {name: "".join(value).strip() for name, *value in flags if name}


def flags_of(compile_specs: Sequence[Any]) -> Flags:
    values = (bytes(spec.value) for spec in compile_specs if spec.key == "compile_flags")
    return parse_flags(b" ".join(values).decode(errors="replace"))


def why_not_for(board: EthosU, flags: Flags, locate_ini: Callable[[str], Path]) -> str | None:
    """Only the settings that the board names are compared."""
    if (npu := flags.get("--accelerator-config", "an unknown NPU")) != board.name:
        return f"this delegate was compiled for {npu}, not for {board.name}"
    wanted = parse_flags(" ".join(board.extra_flags or ()))
    named = {"--system-config": board.system_config, "--memory-mode": board.memory_mode}
    wanted |= {name: value for name, value in named.items() if value is not None}
    for name, value in wanted.items():
        if flags.get(name) != value and not name.startswith(_REPORTING_FLAGS):
            found = f"with {_flag(name, flags[name])}, not with" if name in flags else "without"
            return f"this delegate was compiled {found} {_flag(name, value)}"
    if board.config_ini is not None:
        used, given = flags.get("--config", ""), str(board.config_ini)
        if used != given and not _are_alike(locate_ini(used), locate_ini(given)):
            return f"this delegate was compiled with the ini file {used}, not with {given}"
    return None


def _flag(name: str, value: str) -> str:
    return f"{name}={value}" if value else name


def _are_alike(used: Path, given: Path) -> bool:
    """A program holds only the path, and that may be one of the machine that built it."""
    if used.is_file() and given.is_file():
        return used.read_bytes().splitlines() == given.read_bytes().splitlines()
    return used.name == given.name
