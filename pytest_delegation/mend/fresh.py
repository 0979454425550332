"""Check an export script in a process that has done nothing but load the user's model."""

import copyreg
import io
import pickle
import sys
import tempfile
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.utils import parametrize

from ..build.arguments import prepared
from ..build.case import Case
from ..build.export import export_module
from ..build.session import Session
from ..core.errors import DelegationSetupError, ToolError
from ..core.result import Result
from ..execute.child import Child
from ..execute.graphs.exported import as_module
from ..execute.graphs.sources import is_users_file
from ..model.model import Model, private_copy
from ..report.bundle.folders import Bundles
from ..run import run_case
from ..upstream.blame import call_out
from ..upstream.output import muted

# A whole check makes many calls of the tools, for each of which `timeout` holds.
_CALLS_IN_A_CHECK = 20
_NAME = "The fresh process"


@dataclass(frozen=True)
class _Given:
    """What the user would call the script with."""

    module: nn.Module
    example: tuple[Any, ...]
    calibration: list[tuple[Any, ...]] | None
    metric: Any


class FreshProcess:
    """It starts at once, so that its imports are done when the search is."""

    def __init__(self, model: Model, case: Case, session: Session) -> None:
        self._case, self._session = case, session
        method = model.methods["forward"]
        calibration = None if method.calibration is None else list(method.calibration_arguments())
        (example,) = replace(method, calibration=None).calibration_arguments()
        try:
            given = _pickled(
                _Given(private_copy(model.module), example, calibration, model.metric), model
            )
        except Exception as error:
            raise DelegationSetupError(
                "The script is checked in a fresh process, and the model or its metric cannot be "
                f"pickled for that: {type(error).__name__}: {error}"
            ) from None
        self._child = Child(_CALLS_IN_A_CHECK * case.options.timeout)
        self._pool = ThreadPoolExecutor(1)
        self._loading = self._pool.submit(self._child.call, _NAME, _load, _users_files(), given)

    def check(
        self, script: str, mended: Model, case: Case, folder: Path | None, bundles: Bundles | None
    ) -> Result:
        """`mended` and `case` are those of the last round. The board stays the user's own."""
        method = mended.methods["forward"]
        data = replace(method, calibration=method.evaluation).calibration_arguments()
        arguments = {
            "evaluation": None if method.evaluation is None else list(data),
            "state": None if method.state_is_inferred else method.state,
            "quantized_io": mended.recipe.quantized_io,
        }
        options = replace(case.options, target=(), fixes=False, minimize=None, no_cache=True)
        own = replace(self._case, layout=case.layout, options=options, reader="user")
        session = replace(self._session.options, target=(), no_cache=True), self._session.root
        job = partial(
            _check, script, mended.name, method.filler_rows, own, session, folder, bundles
        )
        try:
            self._loading.result()
            result: Result = self._child.call(_NAME, partial(job, **arguments))
        except ToolError as error:
            raise DelegationSetupError(
                f"No script was written, since it could not be checked. {error}"
            ) from None
        return result

    def close(self) -> None:
        self._pool.shutdown()
        self._child.close()


def _users_files() -> dict[str, str]:
    """pytest and the command import the user's files under names that `sys.path` may not find."""
    files = {name: vars(each).get("__file__") for name, each in list(sys.modules.items()) if each}
    return {n: file for n, file in files.items() if isinstance(file, str) and is_users_file(file)}


def _pickled(given: _Given, model: Model) -> bytes:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            # A graph's own way loses the module and the source line of each node.
            if each is given.module and isinstance(each, GraphModule):
                with muted():
                    program = export_module(each, model.methods["forward"], model.recipe)
                    torch.export.save(program, saved := io.BytesIO())
                return _saved_module, (saved.getvalue(),)
            # torch refuses to pickle such a module, since its class is made at run time.
            if isinstance(each, nn.Module) and parametrize.is_parametrized(each):
                return copyreg.__newobj__, (type(each),), vars(each)  # type: ignore[attr-defined]
            return super().reducer_override(each)

    Pickler(buffer := io.BytesIO()).dump(given)
    return buffer.getvalue()


# The rest runs in the fresh process.

_loaded: list[_Given] = []


class _Finder:
    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> Any:
        if name in self._files:
            return util.spec_from_file_location(name, self._files[name])
        # pytest makes up the packages above a test's module.
        is_above = any(each.startswith(f"{name}.") for each in self._files)
        return util.spec_from_loader(name, None, is_package=True) if is_above else None


def _load(files: Mapping[str, str], given: bytes) -> None:
    sys.meta_path.append(_Finder(files))
    _loaded.append(call_out(pickle.loads, given))
    import_module("executorch.exir")


def _saved_module(saved: bytes) -> GraphModule:
    import_module("torch.ao.quantization.fx._decomposed")
    return as_module(call_out(torch.export.load, io.BytesIO(saved)))


def _check(
    script: str,
    name: str,
    filler_rows: int,
    case: Case,
    settings: tuple[Any, Path],
    folder: Path | None,
    bundles: Bundles | None,
    **arguments: Any,
) -> Result:
    (given,) = _loaded
    with (
        tempfile.TemporaryDirectory(prefix="delegation-") as temporary,
        closing(Session(*settings, uuid.uuid4().hex, None)) as session,
    ):
        Path(temporary, "the_export_script.py").write_text(script, encoding="utf-8")
        sys.path.append(temporary)
        ship = call_out(import_module, "the_export_script")
        module, inputs = call_out(ship.mend, given.module, given.example)
        lower = partial(ship.lower, calibration=given.calibration)
        with prepared(
            [case], session, module, inputs, lower=lower, metric=given.metric, **arguments
        ) as model:
            model = model.with_each_method(lambda each: replace(each, filler_rows=filler_rows))
            result = run_case(replace(model, name=name), case, session, folder, bundles=bundles)
    return bundles.finish_case(result) if bundles else result
