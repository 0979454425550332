"""Why something has no key, in words for the user."""

from types import CodeType
from typing import NamedTuple


class Opaque(Exception):
    """No key can cover this. The message says why, and `line` where, as a file and a number."""

    def __init__(self, reason: str, line: tuple[str, int] | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Origin(NamedTuple):
    """The last place in the user's code on the way to something."""

    # What a sentence about it begins with, such as `Detector.forward`.
    subject: str
    line: tuple[str, int] | None = None
    # What that line names, such as `os.getenv`.
    name: str | None = None

    def opaque(self, predicate: str) -> Opaque:
        return Opaque(f"{self.subject} {predicate}", self.line)


def origin_in(code: CodeType, line: int, name: str | None = None) -> Origin:
    function = code.co_qualname.rpartition("<locals>.")[2]
    subject = "A lambda" if function.endswith("<lambda>") else function
    return Origin(subject, (code.co_filename, line), name)
