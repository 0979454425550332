"""`EthosU`, which describes a board, and whether a delegate was compiled for that board."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from ...core.errors import DelegationSetupError, require_matching, with_constructor_checked
from ..target import Schedule

ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)

# A clock above this was given in Hz or kHz, and would let any model meet its max_ms.
_MOST_MHZ = 10_000

# ExecuTorch appends its own value of each, so Vela would ignore or mix in the user's.
_FLAGS_WITH_AN_ARGUMENT = {
    "--accelerator-config": "name",
    "--config": "config_ini",
    "--memory-mode": "memory_mode",
    "--system-config": "system_config",
}


@with_constructor_checked
@dataclass(frozen=True)
class EthosU:
    """An NPU with a board's settings. They mean what they mean in `EthosUCompileSpec`.

    `name` can be a pattern, such as "ethos-u55-*". `clock_mhz` turns cycles into milliseconds,
    and is by default the clock of the system config.
    """

    name: str
    _: KW_ONLY
    system_config: str | None = None
    memory_mode: str | None = None
    config_ini: str | os.PathLike[str] | None = None
    extra_flags: Sequence[str] | None = None
    max_scratch_size: int | None = None
    clock_mhz: float | None = None

    def __post_init__(self) -> None:
        require_matching("Ethos-U target", self.name, ACCELERATORS)
        is_number = isinstance(self.clock_mhz, int | float) and self.clock_mhz is not True
        if self.clock_mhz is not None and not (is_number and 0 < self.clock_mhz < _MOST_MHZ):
            raise DelegationSetupError(
                f"clock_mhz is the NPU's clock in MHz, as in 400, not {self.clock_mhz!r}."
            )
        for key in ("system_config", "memory_mode"):
            if not isinstance(value := getattr(self, key), str | None):
                raise DelegationSetupError(f"{key} must be a name from Vela's ini, not {value!r}.")
        if not isinstance(self.config_ini, str | os.PathLike | None):
            raise DelegationSetupError(f"config_ini must be a path, not {self.config_ini!r}.")
        if (size := self.max_scratch_size) is not None and (type(size) is not int or size <= 0):
            raise DelegationSetupError(
                f"max_scratch_size must be a whole number of bytes above 0, not {size!r}."
            )
        flags = self.extra_flags or ()
        if not isinstance(flags, list | tuple) or not all(isinstance(f, str) for f in flags):
            raise DelegationSetupError(
                f'extra_flags must be a list, as in ["--optimise=Size"], not {flags!r}.'
            )
        for word in " ".join(flags).split():
            for flag, argument in _FLAGS_WITH_AN_ARGUMENT.items():
                # Vela accepts any unambiguous beginning of a flag.
                if word.startswith("--") and flag.startswith(word.partition("=")[0]):
                    raise DelegationSetupError(
                        f"Give {flag} as EthosU's {argument} argument, not in extra_flags."
                    )
        object.__setattr__(self, "extra_flags", tuple(flags))


def as_code(board: EthosU) -> str:
    """What `target=` takes for the board."""
    given = {key: value for key, value in vars(board).items() if value and key != "name"}
    settings = [
        f"{key}={json.dumps(v, default=os.fspath, ensure_ascii=False)}" for key, v in given.items()
    ]
    return f'EthosU("{board.name}", {", ".join(settings)})' if settings else f'"{board.name}"'


def flags_for(schedule: Schedule, own: Sequence[str]) -> list[str] | None:
    """The flags for Vela, with that of the schedule last. None if they have it already."""
    flags = parse_flags(" ".join(own))
    aim = "Size" if schedule == "size" else "Performance"
    has_the_aim = flags.get("--optimise", "Performance") == aim
    if has_the_aim and isinstance(schedule, str):
        return None
    name, value = (
        ("--optimise", aim) if isinstance(schedule, str) else ("--arena-cache-size", schedule)
    )
    dropped = {name} if has_the_aim else {name, "--optimise"}
    return [*(_flag(n, v) for n, v in flags.items() if n not in dropped), f"{name}={value}"]


# The board that a delegate was compiled for, as its compile specs record it.

# By a flag's name, its value. A switch has an empty one.
Flags = dict[str, str]

# These flags change what Vela prints, and not what it compiles.
_REPORTING_FLAGS = ("--verbose-", "--show-", "--timing", "--enable-debug-db")


def parse_flags(command: str) -> Flags:
    # Only cut before a flag, because a path may hold spaces.
    flags = (re.split("[= ]", flag.strip(), maxsplit=1) for flag in re.split(" (?=--)", command))
    return {name: "".join(value).strip() for name, *value in flags if name}


def flags_of(compile_specs: Sequence[Any]) -> Flags:
    values = (bytes(spec.value) for spec in compile_specs if spec.key == "compile_flags")
    return parse_flags(b" ".join(values).decode(errors="replace"))


def why_not_for(board: EthosU, flags: Flags, locate_ini: Callable[[str], Path]) -> str | None:
    """Why a delegate with these flags does not suit the settings that the board names."""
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
