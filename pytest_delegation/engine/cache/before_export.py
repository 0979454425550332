"""Describe what export would be given, without exporting.

Two descriptions back each other up. One is all that the model can reach, which covers every branch
of its code. The other is one eager run, which shows whatever else took part.
"""

import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from ...graphs.sources import Frame, users_site
from ...inputs.example import Inputs
from ...isolation.garbage import collecting_after
from ...isolation.random_state import seed_all
from .fingerprint import Opaque, digest
from .reach import Reach

# Their versions are in the key.
_KNOWN_PACKAGES = {"torch", "pytest_delegation", *sys.stdlib_module_names}


def describe_model(model: nn.Module, example: Inputs, root: Path) -> str:
    """Runs `model`, which may change it. Raises if the description would not pin down its graph."""
    reach = Reach(model, only_named_methods=True)
    seed_all()
    with torch.no_grad(), _attention_unfused(), _OpsNoted() as noted, _code_noted() as ran:
        outputs, structure = tree_flatten(example.pass_to(model))
    # Such as a global hook, or a patched method of torch's.
    if not ran.issubset(reach.codes):
        raise Opaque
    # Findings quote the source. Once a line has moved, the key after export finds it again.
    sources = [_source_of(code, root) for code in reach.codes]
    return digest(reach.digest, sources, noted.ops, outputs, str(structure))


class _OpsNoted(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten":
            raise Opaque
        result = func(*args, **kwargs or {})
        self.ops.append(f"{func}{tree_map_only(Tensor, _without_values, (args, kwargs, result))}")
        return result


def _without_values(tensor: Tensor) -> str:
    return f"{tensor.dtype}{tensor.shape}{tensor.stride()}{tensor.storage_offset()}"


@contextmanager
def _attention_unfused() -> Iterator[None]:
    """The fused op skips the layer's submodules, and export does not."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def _code_noted() -> Iterator[set[CodeType]]:
    """That of the user and of other packages."""
    # Python has room for one profiler, and the user's cannot always be put back.
    if sys.getprofile() is not None:
        raise Opaque
    ran: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _KNOWN_PACKAGES:
                ran.add(frame.f_code)

    # A collection would run finalizers and callbacks that have nothing to do with the model.
    with collecting_after(0):
        sys.setprofile(note)
        try:
            yield ran
        finally:
            sys.setprofile(None)


def _source_of(code: CodeType, root: Path) -> list[object]:
    file, numbers = code.co_filename, [number or 0 for _, _, number in code.co_lines()]
    linecache.checkcache(file)
    lines = range(code.co_firstlineno, max(numbers) + 1)
    return [numbers, *(users_site([Frame(file, number)], root) for number in lines)]
