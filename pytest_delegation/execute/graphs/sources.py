"""Find the line of the user's code behind a graph node or an exception."""

import linecache
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch.fx import Node

from ...core.findings import Place
from .exported import called_op, module_of

_FRAME = re.compile(r'File "(.+?)", line (\d+)(?:, in .*\n    (?! *File ")(.*))?')
_NOT_THE_USERS = re.compile(
    r"^<|/(site|dist)-packages/(torch|torchao|executorch|sympy|numpy)/|/executorch/(backends|exir)/"
    r"|/pytest_delegation/|/lib/python3[\d.]*/(?!site-packages|dist-packages)"
)


class Site(NamedTuple):
    source: str | None = None
    line: str | None = None


class Frame(NamedTuple):
    file: str
    number: int
    # As a traceback quotes it. For a saved program, the file may be gone or edited since.
    text: str = ""


def frames_in(traceback: str) -> list[Frame]:
    return [Frame(file, int(number), text) for file, number, text in _FRAME.findall(traceback)]


def is_users_file(file: str) -> bool:
    """Whether the file is neither upstream's nor the plugin's."""
    return not _NOT_THE_USERS.search(file)


def users_frame(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame in a file of the user's."""
    own = [frame for frame in frames if is_users_file(frame.file)]
    return own[-1] if own else None


def users_site(frames: Iterable[Frame], root: Path) -> Site:
    if (frame := users_frame(frames)) is None:
        return Site()
    file, number, text = frame
    shown = file.rpartition("/site-packages/")[2]
    if shown == file and Path(file).is_relative_to(root):
        shown = str(Path(file).relative_to(root))
    return Site(f"{shown}:{number}", (text or linecache.getline(file, number)).strip() or None)


def frame_of(node: Node) -> Frame | None:
    return users_frame(frames_in(node.meta.get("stack_trace") or ""))


def site_of(node: Node, root: Path) -> Site:
    return users_site(frames_in(node.meta.get("stack_trace") or ""), root)


def called_function(node: Node) -> str:
    """The torch function that the user's code called, such as `softmax`, or "" if unknown."""
    call, _ = node.meta.get("torch_fn") or ("", "")
    return re.sub(r"(\.\w+)?_\d+$", "", call).strip("_")


def place_of(node: Node, root: Path) -> Place:
    (module, module_class), site = module_of(node), site_of(node, root)
    return Place(
        op=called_op(node) or (node.name if "input" in node.name else f"input {node.name}"),
        module=module,
        module_class=module_class,
        source=site.source,
        source_line=site.line,
    )
