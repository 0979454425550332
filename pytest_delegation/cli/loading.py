"""Load a model or its data from the user's files. Whatever goes wrong is told in one line."""

import sys
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import util
from inspect import isfunction
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..backends import Backend, EthosU
from ..core.errors import DelegationSetupError, require_known
from ..execute.graphs.sources import Frame, users_site
from ..model.model import in_eval_mode
from ..upstream.global_state import global_state_restored, seed_all
from ..upstream.output import muted
from .arguments import ModelSource, require_readable

_MAX_QUOTED = 200
_ARMS_MODEL, _ARMS_INPUTS = "ModelUnderTest", "ModelInputs"


def load_model(source: ModelSource) -> tuple[Any, Any]:
    """The model and its inputs. A saved program brings its own."""
    if source.kind != ".py":
        return _load_pt2(source.file), None
    # Seed as the marker does, so that random weights are the same in every run.
    seed_all()
    with _users_code(f"Importing {source.file}"):
        module = _import_file(source.file.absolute())
    if source.function in ("", _ARMS_MODEL) and not isfunction(vars(module).get(_ARMS_MODEL)):
        return _as_for_arms_compiler(module, source.file)
    return _call_function(module, source.file, source.function or _ARMS_MODEL)


def load_target(file: Path, name: str) -> Backend | EthosU:
    """The `Backend` or `EthosU` that a variable in the user's file holds."""
    require_readable(file)
    with _users_code(f"Importing {file}"):
        module = _import_file(file.absolute())
    targets = {n: v for n, v in vars(module).items() if isinstance(v, Backend | EthosU)}
    return targets[require_known(f"Backend or EthosU in {file}:", name, targets)]


def load_data(file: Path) -> Any:
    """The stacked samples of one input, or from a `.npz` those of several."""
    require_readable(file)
    try:
        if file.suffix == ".npz":
            return _arguments_in(file)
        # Mapping keeps a large data set out of memory, and reads no pickles.
        return np.lib.format.open_memmap(file, mode="c")  # type: ignore[no-untyped-call]
    except Exception as error:
        raise DelegationSetupError(
            f"{file} is not a whole .npy or .npz file of numbers ({_one_line(error)}). "
            "Write it with np.save, or with np.savez for several inputs."
        ) from None


def _arguments_in(file: Path) -> tuple[Any, ...] | dict[str, Any]:
    with np.load(file) as archive:
        arrays = dict(archive)
    # These are the names that `np.savez` gives to arrays that have none.
    are_by_position = list(arrays) == [f"arr_{n}" for n in range(len(arrays))]
    return tuple(arrays.values()) if are_by_position else arrays


def _load_pt2(file: Path) -> torch.export.ExportedProgram:
    if not zipfile.is_zipfile(file):
        raise DelegationSetupError(
            f"{file} is truncated, or not a .pt2 file. Write it with torch.export.save; "
            "if Git LFS holds it, run git lfs pull."
        )
    try:
        with global_state_restored(), muted():
            _register_quantized_ops()
            return torch.export.load(file)
    except Exception as error:
        raise DelegationSetupError(
            f"torch {torch.__version__} cannot load {file} ({type(error).__name__}). Write it "
            "with this release's torch.export.save, or use file.py:function if it has custom ops."
        ) from None


def _register_quantized_ops() -> None:
    """A program that was saved after quantizing names them."""
    import torch.ao.quantization.fx._decomposed  # noqa: F401


def _as_for_arms_compiler(module: ModuleType, file: Path) -> tuple[Any, Any]:
    if missing := [name for name in (_ARMS_MODEL, _ARMS_INPUTS) if not hasattr(module, name)]:
        raise DelegationSetupError(
            f"{file} has no {' or '.join(missing)}. Define {_ARMS_MODEL} and {_ARMS_INPUTS} in "
            f"it, or name a function that returns (model, inputs), as in {file}:build."
        )
    model, inputs = getattr(module, _ARMS_MODEL), getattr(module, _ARMS_INPUTS)
    if not isinstance(model, torch.nn.Module):
        raise DelegationSetupError(
            f"{_ARMS_MODEL} in {file} must be an instance of torch.nn.Module, as in "
            f"{_ARMS_MODEL} = MyModel(), not {model!r:.80}."
        )
    # Arm's compiler switches to eval mode itself, so these files seldom do.
    return in_eval_mode(model), tuple(inputs) if isinstance(inputs, list) else inputs


def _call_function(module: ModuleType, file: Path, name: str) -> tuple[Any, Any]:
    function = getattr(module, name, None)
    if not callable(function):
        own = [n for n, v in vars(module).items() if _defined_in(v, module)]
        require_known(f"function in {file}:", name, own)
    seed_all()
    with _users_code(f"{file}:{name}"):
        returned = function()  # type: ignore[misc]
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        found = type(returned).__name__
        if isinstance(returned, tuple | list):
            found = f"{len(returned)} values"
        raise DelegationSetupError(f"{file}:{name} must return (model, inputs), not {found}.")
    return returned[0], returned[1]


def _defined_in(value: object, module: ModuleType) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module.__name__


def _import_file(file: Path) -> ModuleType:
    """Import it as a part of its package, if it has one, with the imports that a script has."""
    packages = [*takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents)]
    top = file.parents[len(packages)]
    sys.path[:0] = [str(top), str(Path.cwd())]
    name = ".".join([*(folder.name for folder in reversed(packages)), file.stem.replace(".", "_")])
    # A file named like a module that is in use, such as random.py, must not replace it.
    while name in sys.modules:
        name += "_"
    spec = util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    # Dynamo finds a function's globals through `sys.modules`.
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(action: str) -> Iterator[None]:
    try:
        yield
    # A script that calls sys.exit(0) must not end the command as if it had passed.
    except (Exception, SystemExit) as error:
        walked = traceback.walk_tb(error.__traceback__)
        frames = [Frame(frame.f_code.co_filename, line) for frame, line in walked]
        source = users_site(frames, Path.cwd()).source
        place = f" at {source}" if source else ""
        raise DelegationSetupError(f"{action} raised{place}: {_one_line(error)}") from None


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_MAX_QUOTED]}"
