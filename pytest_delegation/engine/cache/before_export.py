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

from ...graphs.exported import FUSED_ATTENTION_OPS
from ...graphs.sources import Frame, users_frame, users_site
from ...inputs.example import Inputs
from ...isolation.random_state import seed_all
from .fingerprint import Opaque, digest
from .reach import Reach


def describe_model(model: nn.Module, example: Inputs, gradients: bool, root: Path) -> str:
    """Runs `model`, which may change it. Raises if the description would not pin down its graph."""
    reach = Reach(model, only_named_methods=True)
    seed_all()
    with torch.set_grad_enabled(gradients), _OpsNoted() as noted, _code_noted() as ran:
        outputs, structure = tree_flatten(example.pass_to(model))
    # Such as a global hook, or a patched method of torch's.
    if any(users_frame([Frame(code.co_filename, 0)]) for code in ran.difference(reach.codes)):
        raise Opaque
    # Findings quote the source. Once a line has moved, the key after export finds it again.
    sources = [_source_of(code, root) for code in reach.codes]
    return digest(reach.digest, sources, noted.ops, outputs, str(structure))


class _OpsNoted(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Export takes another way through attention than the fused one.
        if func.namespace != "aten" or func.overloadpacket.__name__ in FUSED_ATTENTION_OPS:
            raise Opaque
        result = func(*args, **kwargs or {})
        self.ops.append(f"{func}{tree_map_only(Tensor, _without_values, (args, kwargs, result))}")
        return result


def _without_values(tensor: Tensor) -> str:
    return f"{tensor.dtype}{tensor.shape}{tensor.stride()}{tensor.storage_offset()}"


@contextmanager
def _code_noted() -> Iterator[set[CodeType]]:
    # Python has room for one profiler, and the user's cannot always be put back.
    if sys.getprofile() is not None:
        raise Opaque
    ran: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            ran.add(frame.f_code)

    sys.setprofile(note)
    try:
        yield ran
    finally:
        sys.setprofile(None)


def _source_of(code: CodeType, root: Path) -> list[object]:
    file, numbers = code.co_filename, [number for _, _, number in code.co_lines()]
    linecache.checkcache(file)
    return [
        numbers,
        *(users_site([Frame(file, n)], root) for n in sorted({*filter(None, numbers)})),
    ]
