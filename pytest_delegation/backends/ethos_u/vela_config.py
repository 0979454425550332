"""Find a board's Vela ini file, catch its mistakes, and read what it means for the NPU."""

import configparser
import os
import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from ...errors import DelegationSetupError, require_known
from ...isolation.output import muted
from .board import EthosU, Flags
from .ini_file import IniFile, lineage, require_effective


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
    """Find the file as Vela does: a relative path of two parts names one of Vela's own."""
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


@dataclass(frozen=True)
class Placement:
    # Vela's own figures call such weights "on-chip flash".
    weights_in_sram: bool
    # The scratch arena is in DRAM, and SRAM only caches it.
    has_cache: bool


def read_placement(ini: Path, flags: Flags) -> Placement | None:
    """Which memory holds what, or None if the ini file is not here or does not say."""
    parser = configparser.ConfigParser(interpolation=None)

    def setting(section: str, key: str) -> str:
        found = parser[section]
        return found[key] if key in found else setting(found["inherit"], key)

    def memory_of(area: str) -> str:
        port = setting(f"Memory_Mode.{flags['--memory-mode']}", f"{area}_mem_area")
        return setting(f"System_Config.{flags['--system-config']}", f"{port}_port")

    try:
        parser.read(ini, encoding="utf-8")
        return Placement(memory_of("const") == "Sram", memory_of("arena") != "Sram")
    except (configparser.Error, KeyError, RecursionError, UnicodeDecodeError):
        return None


# Vela takes the width of the NPU's bus from the name of the system config, and not from the NPU.
# It is 8 bytes for a name that begins with `Ethos_U55`, and 16 for any other.

_U55_PREFIX = "Ethos_U55"


def fitting_name(flags: Flags) -> str | None:
    """A name that gives the NPU's own bus, or None if the system config has one."""
    name, npu = flags.get("--system-config"), flags.get("--accelerator-config", "")
    if name is None or name.startswith(_U55_PREFIX) == ("u55" in npu):
        return None
    family = "".join(re.findall(r"u\d+", npu)).upper()
    return f"Ethos_{family}_{name.removeprefix(_U55_PREFIX).lstrip('_')}"


def with_section_renamed(ini: bytes, old: str, new: str) -> bytes:
    """A section that already has the new name steps aside."""
    for before, after in ((new, f"{new}.unused"), (old, new)):
        # It stands in its own header, and wherever another section inherits from it.
        name = re.escape(f"System_Config.{before}".encode()) + rb"(?=\]|[ \t\r]*$)"
        replacement = f"System_Config.{after}".encode().replace(b"\\", rb"\\")
        ini = re.sub(name, replacement, ini, flags=re.MULTILINE)
    return ini


def misleading_name_warning(flags: Flags) -> str | None:
    if (better := fitting_name(flags)) is None:
        return None
    has, assumed = (8, 16) if better.startswith(_U55_PREFIX) else (16, 8)
    return (
        f"The name of the system config {flags['--system-config']} misleads Vela: it schedules the "
        f"program for a bus of {assumed} bytes, and this NPU's has {has}. A check reports the "
        f"cycles for the NPU's own bus. Rename the section to {better}, so that the schedule "
        "suits it too."
    )
