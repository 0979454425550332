"""The public description of a board with an Ethos-U NPU."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ...records.arguments import with_constructor_checked
from ...records.errors import DelegationSetupError, require_known

ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)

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
    """An NPU with a board's settings. They mean what they mean in `EthosUCompileSpec`."""

    name: str
    _: KW_ONLY
    system_config: str | None = None
    memory_mode: str | None = None
    config_ini: str | os.PathLike[str] | None = None
    extra_flags: Sequence[str] | None = None
    max_scratch_size: int | None = None

    def __post_init__(self) -> None:
        require_known("Ethos-U target", self.name, ACCELERATORS)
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
