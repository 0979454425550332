"""A Vela ini file, line by line.

Vela reads the file twice: with Python's ConfigParser, and with a stricter reader in its compiler
core, which skips in silence what it does not understand. The file has to suit both.
"""

import configparser
import locale
import re
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from ...errors import DelegationSetupError, did_you_mean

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
