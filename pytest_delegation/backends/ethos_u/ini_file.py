"""A Vela ini file, line by line.

Vela reads the file twice: with Python's ConfigParser, and with a stricter reader in its compiler
core, which skips in silence what it does not understand. The file has to suit both.
"""

import configparser
import locale
import re
from dataclasses import dataclass, field
from pathlib import Path

from ...records.errors import DelegationSetupError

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
        """Empty if the compiler core cannot read the line."""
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
