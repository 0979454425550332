"""Find a board's Vela ini file, and catch the mistakes that Vela accepts or reports late."""

import configparser
import os
import re
from importlib.resources import files
from pathlib import Path

from ...records.errors import DelegationSetupError, require_known
from .board import EthosU


def given_ini(board: EthosU) -> str:
    """The path as the user wrote it. It ends up in the `.pte`, so it is passed on unchanged."""
    return "Arm/vela.ini" if board.config_ini is None else os.fspath(board.config_ini)


def builtin_folder() -> Path:
    return Path(str(files("ethosu.vela"))).parent / "config_files"


def find_ini(board: EthosU, working_folder: Path) -> Path:
    given = given_ini(board)
    for folder in (builtin_folder(), working_folder):
        if (folder / given).is_file():
            if not given.endswith(".ini"):
                raise DelegationSetupError(f"Vela reads only files named *.ini: rename {given}.")
            return folder / given
    raise DelegationSetupError(
        f"The Vela ini file {working_folder / given} does not exist. "
        'Give config_ini as Path(__file__).parent / "board.ini".'
    )


def default_vela_section(target: str, kind: str) -> str:
    """The `System_Config` or `Memory_Mode` that this ExecuTorch asks Vela for by default."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    flags = dict(flag.partition("=")[::2] for flag in EthosUCompileSpec(target).compiler_flags)
    return str(flags[f"--{kind.lower().replace('_', '-')}"])


def require_sections(board: EthosU, ini: Path) -> None:
    config = configparser.ConfigParser()
    try:
        config.read_string(ini.read_text(encoding="utf-8"), str(ini))
    except (OSError, UnicodeError, configparser.Error) as error:
        raise DelegationSetupError(
            f"Vela cannot read {ini}; it needs an ini file in UTF-8 without a BOM. {error}"
        ) from None
    for kind, name in (("System_Config", board.system_config), ("Memory_Mode", board.memory_mode)):
        known = [s.removeprefix(f"{kind}.") for s in config.sections() if s.startswith(f"{kind}.")]
        needs_default = name is None and board.config_ini is not None
        if needs_default and default_vela_section(board.name, kind) not in known:
            raise DelegationSetupError(
                f"{ini} lacks ExecuTorch's default {kind} for {board.name}. "
                f"Give {kind.lower()}, one of: {', '.join(known) or 'none'}."
            )
        if name not in (None, "internal-default"):
            require_known(kind.replace("_", " ").lower(), name, known)
    _require_family(board, config)


def _require_family(board: EthosU, config: configparser.ConfigParser) -> None:
    """Refuse a system config whose name, or else an inherited one's, names another NPU."""
    family = board.name.split("-")[1].upper()
    section: str | None = f"System_Config.{board.system_config}"
    for _ in config.sections():
        if section is None:
            return
        if named := re.findall(r"U[568]5", section.upper()):
            if family not in named:
                raise DelegationSetupError(
                    f"The system config {board.system_config} is for an Ethos-{named[0]}, and the "
                    f"target is {board.name}. Choose one for the Ethos-{family}."
                )
            return
        section = config.get(section, "inherit", fallback=None)
