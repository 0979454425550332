"""Find a board's Vela ini file, and catch the mistakes that Vela accepts or reports late."""

import configparser
import os
import re
from importlib.resources import files
from pathlib import Path

from ...isolation.output import muted
from ...records.errors import DelegationSetupError, require_known
from .board import EthosU
from .ini_file import IniFile
from .ini_settings import lineage, require_effective


def given_ini(board: EthosU) -> str:
    """The path as the user wrote it. It ends up in the `.pte`, so it is passed on unchanged."""
    return "Arm/vela.ini" if board.config_ini is None else os.fspath(board.config_ini)


def builtin_folder() -> Path:
    try:
        return Path(str(files("ethosu.vela"))).parent / "config_files"
    except ModuleNotFoundError:
        # A finished program can be judged without Vela. None of Vela's files is found then.
        return Path(os.devnull)


def locate_ini(given: str, working_folder: Path) -> Path:
    """By Vela's rule: a relative path of two parts names one of its own files."""
    path = Path(os.path.normpath(given))
    is_velas = len(path.parts) == 2 and not given.startswith(("/", ".", "~"))
    return (builtin_folder() if is_velas else working_folder) / path


def find_ini(board: EthosU, working_folder: Path) -> Path:
    given = given_ini(board)
    ini = locate_ini(given, working_folder)
    if not ini.is_file() and (working_folder / given).is_file():
        raise DelegationSetupError(
            f"Vela looks for {given} only among its own files, as for any path of two parts. "
            f'Give config_ini as the string "./{given}", or as an absolute path.'
        )
    if not ini.is_file():
        raise DelegationSetupError(
            f"The Vela ini file {working_folder / given} does not exist. "
            'Give config_ini as Path(__file__).parent / "board.ini".'
        )
    if ini.suffix != ".ini":
        raise DelegationSetupError(f"Vela reads only files named *.ini: rename {given}.")
    return ini


def default_vela_section(target: str, kind: str) -> str:
    """The `System_Config` or `Memory_Mode` that this ExecuTorch asks Vela for by default."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    flags = dict(flag.partition("=")[::2] for flag in EthosUCompileSpec(target).compiler_flags)
    return str(flags[f"--{kind.lower().replace('_', '-')}"])


def require_usable(board: EthosU, file: Path) -> None:
    ini = IniFile(file)
    for kind, name in _sections(board).items():
        known = [s.removeprefix(f"{kind}.") for s in ini.sections if s.startswith(f"{kind}.")]
        listed = ", ".join(known) or "none"
        if name == "internal-default":
            raise DelegationSetupError(
                f"Vela refuses {kind.lower()}={name!r} beside an ini file, and ExecuTorch always "
                f"gives it one. Leave it out, or choose one of: {listed}."
            )
        if name is not None:
            require_known(kind.replace("_", " ").lower(), name, known)
        elif board.config_ini is not None and default_vela_section(board.name, kind) not in known:
            raise DelegationSetupError(
                f"{file} lacks ExecuTorch's default {kind} for {board.name}. "
                f"Give {kind.lower()}, one of: {listed}."
            )
    if board.system_config:
        _require_family(board, lineage(ini, f"System_Config.{board.system_config}"))
    if board.config_ini is not None:
        names = [
            name or default_vela_section(board.name, k) for k, name in _sections(board).items()
        ]
        require_effective(ini, *names)
        _require_accepted(board, file, *names)


def _sections(board: EthosU) -> dict[str, str | None]:
    return {"System_Config": board.system_config, "Memory_Mode": board.memory_mode}


def _require_family(board: EthosU, sections: list[str]) -> None:
    """Refuse a system config whose name, or else an inherited one's, names another NPU."""
    family = board.name.split("-")[1].upper()
    named = next(filter(None, (re.findall(r"U[568]5", name.upper()) for name in sections)), None)
    if named and family not in named:
        raise DelegationSetupError(
            f"The system config {board.system_config} is for an Ethos-{named[0]}, and the "
            f"target is {board.name}. Choose one for the Ethos-{family}."
        )


def _require_accepted(board: EthosU, file: Path, system_config: str, memory_mode: str) -> None:
    """Vela's own rules, such as which memory may hold what. Later, they would blame the model."""
    from ethosu.vela.architecture_features import ArchitectureFeatures
    from ethosu.vela.errors import VelaError

    try:
        with muted():
            ArchitectureFeatures(
                vela_config_files=[str(file)],
                accelerator_config=board.name,
                system_config=system_config,
                memory_mode=memory_mode,
                max_blockdep=ArchitectureFeatures.MAX_BLOCKDEP,
                verbose_config=False,
                arena_cache_size=None,
            )
    except (VelaError, KeyError, ValueError, configparser.Error) as error:
        raise DelegationSetupError(
            f"Vela refuses {system_config} with {memory_mode} in {file}: "
            f"{getattr(error, 'data', repr(error))}"
        ) from None
