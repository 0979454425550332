"""Any other ExecuTorch backend, through the partitioner that the user gives."""

from __future__ import annotations

import inspect
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.errors import (
    DelegationSetupError,
    require_bool,
    why_not_callable_with,
    with_constructor_checked,
)
from ...execute.child import Child
from ...upstream.blame import call_out
from ..target import Lowered, Programs, Target, Traits, Workspace, of_another_backend

if TYPE_CHECKING:
    from ...execute.program import Program
    from ...execute.runner import Runner
    from ...model.model import Recipe


@with_constructor_checked
@dataclass(frozen=True)
class Backend:
    """Any ExecuTorch backend. `name` stands for it in test ids and reports.

    `partitioner()` returns its partitioner, or a list of them. `quantizer()` returns its
    quantizer; without one, the model is lowered as it is. `fold_quantize` is `convert_pt2e`'s.
    """

    name: str
    _: KW_ONLY
    partitioner: Callable[[], Any]
    quantizer: Callable[[], Any] | None = None
    fold_quantize: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise DelegationSetupError(
                "A Backend's name goes into test ids, so it takes only ASCII letters, digits, "
                f'"_", "." and "-", as in "core-ml": {self.name!r}.'
            )
        require_bool("fold_quantize", self.fold_quantize)
        _require_function("partitioner", self.partitioner, method="partition")
        if self.quantizer is not None:
            _require_function("quantizer", self.quantizer, method="annotate")


def _require_function(role: str, given: Any, method: str) -> None:
    wanted = f"{role} must be a function without arguments, as in {role}=lambda: My{role.title()}()"
    # A partitioner can itself be called. Each lowering needs a new one, since they keep state.
    if not callable(given) or (hasattr(given, method) and not inspect.isclass(given)):
        raise DelegationSetupError(f"{wanted}, not {type(given).__name__}.")
    if reason := why_not_callable_with(given):
        raise DelegationSetupError(f"{wanted}: {reason}.")


class CustomTarget(Target):
    described_by = Backend

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name)
        self.traits = Traits(
            device=f"{backend.name} backend",
            is_users=True,
            repro_template="backends/custom/repro.py.jinja",
            # Many backends take no other dim order: Core ML refuses one, and OpenVINO ignores it.
            default_layouts=("given", "contiguous"),
            has_quantizer=backend.quantizer is not None,
            takes_dynamic_shapes=True,
            fold_quantize=backend.fold_quantize,
        )
        self._backend = backend

    def require_ready(self, child: Child, *, runs_on_host: bool = False) -> None:
        self._partitioners()

    def fingerprint(self) -> None:
        """No key covers the user's functions."""
        return

    def default_quantizer(self, compile_spec: Any) -> Any:
        return self._made_by("quantizer")

    def lower(self, programs: Programs, spec: Any, recipe: Recipe, workspace: Workspace) -> Lowered:
        from ..edge import strip_exported, to_edge

        if recipe.quantized_io:
            strip_exported(programs)
        make_edge = partial(to_edge, programs, self._partitioners(), recipe.transform_passes)
        return self.lower_by(make_edge, workspace)

    def lower_by(self, make_edge: Callable[[], Any], workspace: Workspace) -> Lowered:
        from ...execute.graphs.exported import delegates_by_method
        from ...execute.runtime import RuntimeRunner, require_backends

        edge = make_edge()
        needed = sorted({d.backend_id for each in delegates_by_method(edge).values() for d in each})

        def on_runtime(program: Program) -> Runner:
            require_backends(workspace.child, needed)
            return RuntimeRunner(workspace.child, program)

        return Lowered(edge=edge, host_runner=on_runtime)

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        if None in self._backend_ids or backend_id in self._backend_ids:
            return None
        return of_another_backend(backend_id, self.name)

    def prepare_repro(self, folder: Path) -> dict[str, Any]:
        partitioners = [
            _saved(each, folder / f"partitioner_{n}.pickle")
            for n, each in enumerate(self._partitioners())
        ]
        quantizer = self.traits.has_quantizer and _saved(
            self._made_by("quantizer"), folder / "quantizer.pickle"
        )
        return {"partitioners": partitioners, "quantizer": quantizer}

    @cached_property
    def _backend_ids(self) -> set[str | None]:
        """The backends of the partitioners. None stands for a partitioner that does not say."""
        specs = (getattr(each, "delegation_spec", None) for each in self._partitioners())
        return {getattr(spec, "backend_id", None) for spec in specs}

    def _partitioners(self) -> list[Any]:
        made = self._made_by("partitioner")
        partitioners = list(made) if isinstance(made, list | tuple) else [made]
        if not partitioners or not all(
            hasattr(each, "partition") and not isinstance(each, type) for each in partitioners
        ):
            raise DelegationSetupError(
                f"The partitioner function of {self.name} must return a partitioner or a list of "
                f"them, not {made!r:.80}."
            )
        return partitioners

    def _made_by(self, role: str) -> Any:
        try:
            return call_out(getattr(self._backend, role))
        except Exception as error:
            raise DelegationSetupError(
                f"The {role} function of {self.name} raised {type(error).__name__}: {error}"
            ) from error


def _saved(made: object, file: Path) -> dict[str, str]:
    """Where a script finds it again: in a file or, if it cannot be pickled, only by its class."""
    try:
        content = pickle.dumps(made)
    except Exception:
        return {"kind": f"{type(made).__module__}:{type(made).__qualname__}"}
    file.write_bytes(content)
    return {"file": file.name}
