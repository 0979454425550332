"""Call the user's `lower` on copies, and keep what the later stages need of its work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from ...backends.protocol import Lowered, Target
from ...graphs.flatc import flatc_found
from ...graphs.lowered import delegate_calls, delegate_of
from ...graphs.rejections import rejections_noted
from ...inputs.example import Inputs
from ...isolation.blame import call_out
from ...isolation.random_state import seed_all
from ...numerics.accuracy.constants import constant_losses
from ...numerics.programs import Program
from ...records.errors import DelegationSetupError
from ...records.result import LayerLoss
from ..eager import private_copy
from ..managers import manager_in
from ..model import ModelUnderTest
from ..resources import Resources
from .watch import QuantizationWatch, Serialization, lowerings_reported, serializations_reported


@dataclass(frozen=True)
class Source:
    """The program that the function gave to ExecuTorch, as it was then."""

    program: Program
    constant_losses: list[LayerLoss]
    files: dict[str, bytes]


class FunctionCall:
    def __init__(
        self,
        model: ModelUnderTest,
        target: Target,
        resources: Resources,
        snapshot: Callable[[str, ExportedProgram], dict[str, bytes]],
    ) -> None:
        self.sources: list[Source] = []
        # The function's own copy of the model.
        self.module = private_copy(model.module)
        self._model = model
        self._target = target
        self._resources = resources
        self._snapshot = snapshot
        self._quantization = QuantizationWatch()
        self._serializations: list[Serialization] = []
        self._manager: Any = None

    @property
    def calibration_samples(self) -> list[Inputs]:
        return self._quantization.samples

    def run(self) -> Lowered:
        """If this returns, there is one source. A lowering of it that failed is returned too."""
        with (
            rejections_noted(),
            flatc_found(),
            self._quantization.watching(),
            lowerings_reported(self._note_source),
            serializations_reported(self._serializations.append),
        ):
            lowered = self._target.lower_by(self._make_edge, self._resources.child)
        is_misuse = isinstance(lowered.error, DelegationSetupError)
        if lowered.error and (is_misuse or len(self.sources) != 1):
            raise lowered.error
        return replace(lowered, manager=self._manager)

    def _note_source(self, program: ExportedProgram) -> None:
        copied, watch = Program(program), self._quantization
        root = self._resources.root
        losses = constant_losses(watch.constants, watch.converted, root) if watch.converted else []
        stage = "quantized" if copied.is_quantized else "exported"
        self.sources.append(Source(copied, losses, self._snapshot(stage, program)))

    def _make_edge(self) -> Any:
        model = self._model
        assert model.recipe.lower is not None
        args, kwargs = model.example.copy().arguments()
        inputs = args if model.inputs_are_a_tuple else args[0]
        named = {"kwargs": kwargs} if kwargs else {}
        seed_all()
        with torch.set_grad_enabled(model.gradients):
            returned = call_out(model.recipe.lower, self.module, inputs, **named)
        edge = self._edge_of(returned)
        for call in delegate_calls(edge.exported_program().graph_module):
            delegate = delegate_of(call)
            if reason := self._target.why_foreign(delegate.backend_id, delegate.compile_specs):
                raise DelegationSetupError(
                    f"lower compiles for another target than {self._target.id}: {reason}. "
                    "Give your function and the check the same target and board."
                )
        return edge

    def _edge_of(self, returned: object) -> Any:
        if (manager := manager_in(returned)) is None:
            raise DelegationSetupError(
                "lower must return an EdgeProgramManager, an ExecutorchProgramManager or an "
                f"ExportSession, not {type(returned).__name__}. Return what "
                "to_edge_transform_and_lower or to_executorch gives you."
            )
        if manager.methods != {"forward"}:
            raise DelegationSetupError(
                f"lower made the methods {', '.join(sorted(manager.methods))}, and only forward "
                "can be compared with the model. Use assert_fully_delegated for such a program."
            )
        if len(self.sources) > 1:
            raise DelegationSetupError(
                f"lower lowered {len(self.sources)} programs, so it is not clear which one its "
                "result should be compared with. Have it lower just one."
            )
        for each in reversed(self._serializations):
            if self.sources and (manager is each.edge or manager is each.manager):
                self._manager = each.manager
                return each.edge_before
        if not self.sources or not isinstance(manager, EdgeProgramManager):
            raise DelegationSetupError(
                "lower returned a program that it did not lower in this call. Have it export the "
                "model and inputs that it is given, or use assert_fully_delegated."
            )
        return manager
