"""Read a JSON file that people and merges may have edited, and say what is wrong with it."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from ..records.errors import DelegationSetupError

_CONFLICT = re.compile(rb"^(<{7}|={7}|>{7})", re.MULTILINE)
_MEND = "Mend it, or restore it from version control."


def read_document(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read {path}: {error.strerror}.") from None
    if conflict := _CONFLICT.search(content):
        line = content.count(b"\n", 0, conflict.start()) + 1
        raise DelegationSetupError(
            f"{path} has a merge conflict at line {line}. Take either side, as with "
            "`git checkout --ours`, and then run pytest with --delegation-update-baseline."
        )
    if not content.strip():
        raise DelegationSetupError(f"{path} is empty. Restore it, or delete it and write it anew.")
    try:
        document = json.loads(content, object_pairs_hook=_unique, parse_constant=_no_number)
    except ValueError as error:
        raise damaged(path, str(error)) from None
    if not isinstance(document, dict):
        raise damaged(path, "it is no JSON object")
    return document


def require_version(path: Path, found: object, known: int) -> None:
    if type(found) is int and found > known:
        raise DelegationSetupError(
            f"{path} has format {found}, and this release reads only up to {known}. "
            "Upgrade pytest-delegation."
        )
    if found != known:
        raise damaged(path, f"there is no format {found!r}")


def damaged(path: Path, problem: str) -> DelegationSetupError:
    return DelegationSetupError(f"{path} is damaged: {problem}. {_MEND}")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge can leave a key twice, and JSON readers quietly take the last."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {key!r} twice")
    return dict(pairs)


def _no_number(text: str) -> NoReturn:
    raise ValueError(f"{text} is no figure")
