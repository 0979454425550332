"""Find a board's Vela ini file, catch its mistakes, and read what it means for the NPU."""

import configparser
import locale
import os
import re
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import product
from pathlib import Path

from ...core.errors import DelegationSetupError, did_you_mean, require_known
from ...core.warning_codes import CaseWarning, WarningCode
from ...upstream.output import muted
from .board import EthosU, Flags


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
# The bus's width is 8 bytes for a name that begins with `Ethos_U55`, and 16 for any other.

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
        # The name stands in its own header, and wherever another section inherits from it.
        name = re.escape(f"System_Config.{before}".encode()) + rb"(?=\]|[ \t\r]*$)"
        replacement = f"System_Config.{after}".encode().replace(b"\\", rb"\\")
        ini = re.sub(name, replacement, ini, flags=re.MULTILINE)
    return ini


def misleading_name_warning(flags: Flags) -> CaseWarning | None:
    if (better := fitting_name(flags)) is None:
        return None
    has, assumed = (8, 16) if better.startswith(_U55_PREFIX) else (16, 8)
    return WarningCode.SYSTEM_CONFIG_NAME.saying(
        f"The name of the system config {flags['--system-config']} misleads Vela: it schedules the "
        f"program for a bus of {assumed} bytes, and this NPU's has {has}. A check reports the "
        f"cycles for the NPU's own bus. Rename the section to {better}, so that the schedule "
        "suits it too."
    )


# A Vela ini file, line by line.
# Vela reads the file twice: with Python's ConfigParser, and with a stricter reader in its compiler
# core, which skips in silence what it does not understand. The file has to suit both.


_HEADER = re.compile(r"\[(.+?)\](.*)")
_KEY = re.compile(r"([A-Za-z_][\w.]*)[ \t]*=", re.ASCII)
_BLANKS = " \t\r"


@dataclass(frozen=True)
class Line:
    file: Path
    number: int
    text: str

    @property
    def key(self) -> str:
        """The line's key, or "" if Vela's compiler core cannot read the line."""
        match = _KEY.match(self.text)
        return match[1] if match else ""

    @property
    def value(self) -> str:
        return self.text.partition("=")[2].strip(_BLANKS)

    def refusal(self, problem: str) -> DelegationSetupError:
        return DelegationSetupError(f"{self.file}:{self.number}: {problem}\n    {self.text}")


@dataclass
class Section:
    header: Line
    lines: list[Line] = field(default_factory=list)


class IniFile:
    def __init__(self, file: Path) -> None:
        self.sections: dict[str, Section] = {}
        # The compiler core stops reading the file at the first of these.
        self.hash_comments: list[Line] = []
        self.as_python_reads_it = configparser.ConfigParser(interpolation=None)
        text = _decoded(file)
        lines = [Line(file, n, t.strip(_BLANKS)) for n, t in enumerate(text.split("\n"), 1)]
        self._parse_with_python(text, lines)
        section = None
        for line in lines:
            if header := _HEADER.fullmatch(line.text):
                section = self.sections[header[1]] = Section(line)
                if header[2].lstrip().startswith("#"):
                    self.hash_comments.append(line)
            elif line.text.startswith("#"):
                self.hash_comments.append(line)
            elif section and line.text and not line.text.startswith(";"):
                section.lines.append(line)

    def _parse_with_python(self, text: str, lines: list[Line]) -> None:
        try:
            self.as_python_reads_it.read_string(text)
        except configparser.MissingSectionHeaderError as error:
            problem = "Vela wants a [section] first. Only comments with ; may stand above it."
            raise lines[error.lineno - 1].refusal(problem) from None
        except configparser.ParsingError as error:
            problem = "Vela cannot read this line. Write key=value, or begin a comment with ;"
            raise lines[error.errors[0][0] - 1].refusal(problem) from None
        except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
            problem = "This was given before, and Vela refuses to have it twice. Remove one."
            raise lines[(error.lineno or 1) - 1].refusal(problem) from None


def _decoded(file: Path) -> str:
    try:
        content = file.read_bytes()
        text = content.decode("utf-8")
        content.decode(locale.getpreferredencoding(do_setlocale=False))
    except OSError as error:
        raise DelegationSetupError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = content.count(b"\n", 0, error.start) + 1
        raise DelegationSetupError(
            f"{file}:{number}: Vela reads this file as {error.encoding}, and this line holds other "
            "bytes. Remove the letters that are not ASCII, and save it as UTF-8 without a BOM."
        ) from None
    if text.startswith("\ufeff"):
        raise DelegationSetupError(
            f"{file}:1: Vela cannot read a byte order mark. Save the file as UTF-8 without a BOM."
        )
    if "\r" in text.strip() and "\n" not in text:
        raise DelegationSetupError(f"{file}:1: Vela needs lines that end in LF or CRLF, not CR.")
    return text


# Refuse a setting that Vela would ignore, misread or crash on. Unused sections are left alone.

_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_PORTS = ("axi0_port", "axi1_port")
_AREAS = ("const_mem_area", "arena_mem_area", "cache_mem_area")
_PROPERTIES = (
    "clock_scale",
    "ports_used",
    "burst_length",
    "read_latency",
    "write_latency",
    "max_reads",
    "max_writes",
)
# Only Python reads these, so their letter case is free.
_PYTHONS_KEYS = {"core_clock": float, "arena_cache_size": int}
_KEYS = {
    "System_Config": ("core_clock", *_PORTS, *map("_".join, product(_MEMORIES, _PROPERTIES))),
    "Memory_Mode": ("arena_cache_size", *_AREAS),
}
_DECIMAL = r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def require_effective(ini: IniFile, system_config: str, memory_mode: str) -> None:
    system = lineage(ini, f"System_Config.{system_config}")
    mode = lineage(ini, f"Memory_Mode.{memory_mode}")
    _require_readable(ini, [*system, *mode])
    settings = _settings(ini, system, "System_Config") | _settings(ini, mode, "Memory_Mode")
    memories = {line.value for key, line in settings.items() if key in _PORTS}
    for key, line in settings.items():
        # Figures for a memory that is on neither port change nothing.
        if key.partition("_")[0] not in set(_MEMORIES) - memories:
            _require_value(key, line)
    for line in ini.sections["DEFAULT"].lines if "DEFAULT" in ini.sections else ():
        if line.key in _KEYS["System_Config"] + _AREAS and line.key not in {
            *settings,
            *_PYTHONS_KEYS,
        }:
            raise line.refusal("Vela ignores this under [DEFAULT]. Move it into its own section.")
    _require_complete(settings, ini.sections[system[0]], ini.sections[mode[0]])


def lineage(ini: IniFile, name: str) -> list[str]:
    """The section, and those that it inherits from, the nearest first."""
    section = ini.sections[name]
    for position, line in enumerate(section.lines):
        if line.key != "inherit":
            continue
        if any(above.key.lower() not in _PYTHONS_KEYS for above in section.lines[:position]):
            raise line.refusal("Vela ignores the keys above inherit. Make it the first key.")
        kind = name.partition(".")[0]
        above = [
            other
            for other, found in ini.sections.items()
            if found.header.number < section.header.number and other.startswith(f"{kind}.")
        ]
        if line.value not in above:
            hint = did_you_mean(line.value, above)
            raise line.refusal(f"Vela inherits only from a {kind} above this section.{hint}")
        return [name, *lineage(ini, line.value)]
    return [name]


def _require_readable(ini: IniFile, used: list[str]) -> None:
    sections = [ini.sections[name] for name in used]
    end = max(line.number for section in sections for line in (section.header, *section.lines))
    for comment in ini.hash_comments:
        if comment.number < end:
            raise comment.refusal("Vela stops reading at a comment with #. Begin it with ;")
    for name, section in ini.sections.items():
        unreadable = [line for line in section.lines if not line.key and line.number <= end]
        # The first costs the rest of its section, and a second the rest of the file.
        if len(unreadable) > (0 if name in used else 1):
            raise unreadable[0].refusal(
                "Vela skips this line and those after it. Write key=value, with = and plain spaces."
            )


def _settings(ini: IniFile, names: list[str], kind: str) -> dict[str, Line]:
    """The line that gives each key its value in the end."""
    settings = {}
    for name in reversed(names):
        for line in ini.sections[name].lines:
            key = line.key.lower() if line.key.lower() in _PYTHONS_KEYS else line.key
            if key not in (known := ("inherit", *_KEYS[kind])):
                raise line.refusal(
                    f"Vela ignores the key {key} in a {kind}.{did_you_mean(key, known)}"
                )
            if "\n" in ini.as_python_reads_it.get(name, key, fallback=""):
                raise line.refusal("Vela joins the next line to this one. Do not indent that line.")
            settings[key] = line
    settings.pop("inherit", None)
    return settings


def _require_value(key: str, line: Line) -> None:
    value, *comment = re.split(r"\s*[;#]", line.value, maxsplit=1)
    # Python does not read these, and the compiler core reads a line only up to its number's end.
    if comment and not key.endswith(("_max_reads", "_max_writes")):
        raise line.refusal("Vela takes this comment for a part of the value. Give it its own line.")
    if key in (*_PORTS, *_AREAS):
        choices = _MEMORIES if key in _PORTS else ("Axi0", "Axi1")
        if value not in choices:
            listed = ", ".join(choices)
            raise line.refusal(f"{key} must be one of {listed}.{did_you_mean(value, choices)}")
    elif not _is_number(key, value):
        is_decimal = key.endswith(("_clock", "_clock_scale"))
        wanted = "a number with a decimal point, as in 0.125" if is_decimal else "a whole number"
        raise line.refusal(f"{key} must be {wanted}, without a comma or a unit.")


def _is_number(key: str, value: str) -> bool:
    if key not in _PYTHONS_KEYS:
        return bool(re.fullmatch(_DECIMAL if key.endswith("_scale") else r"\d+", value, re.ASCII))
    try:
        _PYTHONS_KEYS[key](value)
    except ValueError:
        return False
    return True


def _require_complete(settings: dict[str, Line], system: Section, mode: Section) -> None:
    for area in _AREAS:
        if area not in settings:
            raise mode.header.refusal(f"Vela needs {area} here, as Axi0 or Axi1.")
        port = f"{settings[area].value.lower()}_port"
        if port not in settings:
            raise system.header.refusal(f"Vela needs {port} here, since {area} names that port.")
        memory = settings[port].value
        if not any(key.startswith(f"{memory}_") for key in settings):
            problem = f"Vela knows a memory only by its keys. Add {memory}_clock_scale."
            raise settings[port].refusal(problem)
