"""The files with which Arm can replay a fault of Vela, with neither PyTorch nor this package."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import numpy as np

from ... import npu
from ...npu.memory import Array
from .vela import Compiled


def bug_report(
    number: int, compiled: Compiled, tensors: Mapping[str, Sequence[Array]]
) -> dict[str, bytes]:
    """For the delegate with that number. `tensors` has those of a call, if it could be called."""
    report, arguments = {}, []
    for argument in compiled.arguments:
        flag, _, value = argument.partition("=")
        if flag == "--config" and Path(value).is_absolute():
            report["vela.ini"], argument = Path(value).read_bytes(), "--config=vela.ini"
        arguments.append(argument)
    if tensors:
        arrays = {f"{kind}_{n}": x for kind, some in tensors.items() for n, x in enumerate(some)}
        np.savez(saved := io.BytesIO(), **arrays)
        report["wrong_call.npz"] = saved.getvalue()
    described = {
        "graph": f"delegate_{number}.tosa",
        "vela": version("ethos-u-vela"),
        "vela_arguments": arguments,
        "has_inputs": bool(tensors),
    }
    return report | {
        "wrong_call.json": json.dumps(described, indent=2).encode(),
        "repro.py": (Path(__file__).parent / "vela_repro.py.txt").read_bytes(),
        "npu.zip": _interpreter(),
    }


def _interpreter() -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file in files(npu).iterdir():
            if file.name.endswith(".py"):
                archive.writestr(f"npu/{file.name}", file.read_bytes())
    return packed.getvalue()
