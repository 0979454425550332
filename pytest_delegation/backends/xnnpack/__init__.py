"""XNNPACK, ExecuTorch's delegate for application processors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...core.options import LAYOUT_NAMES
from ..target import Lowered, Programs, Target, Traits, Workspace, of_another_backend

if TYPE_CHECKING:
    from ...model.model import Recipe


class XnnpackTarget(Target):
    names = ("xnnpack",)
    traits = Traits(
        device="XNNPACK",
        # Under `transpose`, ordinary models come out wrong or fail to run.
        default_layouts=tuple(name for name in LAYOUT_NAMES if name != "transpose"),
        quantizer_code=(
            "from executorch.backends.xnnpack.quantizer import xnnpack_quantizer",
            "quantizer = xnnpack_quantizer.XNNPACKQuantizer()\n"
            "quantizer.set_global(xnnpack_quantizer.get_symmetric_quantization_config())",
        ),
        per_channel_code=(
            "quantizer.set_global("
            "xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True))"
        ),
        takes_dynamic_shapes=True,
        delegates_conversions=True,
        repro_template="backends/xnnpack/repro.py.jinja",
        script_template="backends/xnnpack/script.py.jinja",
    )

    def default_quantizer(self, compile_spec: Any) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())

    def lower(self, programs: Programs, spec: Any, recipe: Recipe, workspace: Workspace) -> Lowered:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        from ..edge import strip_exported, to_edge

        if recipe.quantized_io:
            strip_exported(programs)
        make_edge = partial(to_edge, programs, [XnnpackPartitioner()], recipe.transform_passes)
        return self.lower_by(make_edge, workspace)

    def lower_by(self, make_edge: Callable[[], Any], workspace: Workspace) -> Lowered:
        from ...execute.runtime import RuntimeRunner

        return Lowered(edge=make_edge(), host_runner=partial(RuntimeRunner, workspace.child))

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        if backend_id != "XnnpackBackend":
            return of_another_backend(backend_id, "XNNPACK")
        return None
