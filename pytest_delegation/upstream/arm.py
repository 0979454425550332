"""The patches of Arm's backends, which show their work on the way to Vela and run their ops."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.nn.functional import conv2d
from torch.utils._pytree import tree_map_only

from .blame import call_out
from .patch import patched

# A key of our own, which passes carry along and none acts on.
_ORIGIN_KEY = "pytest_delegation_origin"
_ORIGIN = ("nn_module_stack", "stack_trace", "torch_fn")


def vela_replaced(main: Callable[[list[str]], None]) -> AbstractContextManager[Any]:
    """Have the backend call `main` in place of Vela's own, so that Vela runs in the child."""
    return patched("executorch.backends.arm.arm_vela:vela", lambda _: SimpleNamespace(main=main))


@contextmanager
def nodes_reported(report: Callable[[Node], None]) -> Iterator[None]:
    """Call `report(node)` for each node that the backend has written into a TOSA graph.

    A lookup table does not know which activation it stands for, so the patch notes that on it.
    """

    def noting_origins(replace_uses: Callable[..., Any]) -> Callable[..., Any]:
        def replace_and_note(old: Node, replace_with: Node, *args: Any, **kwargs: Any) -> Any:
            users = call_out(replace_uses, old, replace_with, *args, **kwargs)
            schema = getattr(replace_with.target, "_schema", None)
            is_tosa = schema and schema.name.startswith("tosa::")
            if is_tosa and "nn_module_stack" not in replace_with.meta:
                replace_with.meta[_ORIGIN_KEY] = {k: old.meta[k] for k in _ORIGIN if k in old.meta}
            return users

        return replace_and_note

    def reporting(write: Callable[..., None]) -> Callable[..., None]:
        def write_and_report(node: Node, *args: Any, **kwargs: Any) -> None:
            call_out(write, node, *args, **kwargs)
            node.meta.update(node.meta.get(_ORIGIN_KEY, {}))
            report(node)

        return write_and_report

    with (
        patched("torch.fx:Node.replace_all_uses_with", noting_origins),
        patched("executorch.backends.arm.tosa.backend:process_call_function", reporting),
    ):
        yield


def delegates_reported(
    report: Callable[[bytes], None], scratch_budget: int | None = None
) -> AbstractContextManager[Any]:
    """Call `report(payload)` right after Vela has compiled a delegate.

    The backend would raise for a delegate over `scratch_budget`. The gate says more about it.
    """

    def reporting(compile_tosa: Callable[..., Any]) -> Any:
        def compile_and_report(tosa: bytes, compile_spec: Any) -> Any:
            if scratch_budget and getattr(compile_spec, "max_scratch_size", None) == scratch_budget:
                # The backend made this spec for this call alone.
                compile_spec.max_scratch_size = None
            compiled = call_out(compile_tosa, tosa, compile_spec)
            # Up to ExecuTorch 1.4, the result is plain bytes.
            report(getattr(compiled, "processed_bytes", compiled))
            return compiled

        return staticmethod(compile_and_report)

    return patched(
        "executorch.backends.arm.ethosu:EthosUBackend._compile_tosa_flatbuffer", reporting
    )


def compile_again(delegate: Any, tosa: bytes, spec: Any) -> None:
    """Give a `LoweredBackendModule` what the backend makes of its TOSA graph under another spec."""
    from executorch.backends.arm.ethosu import EthosUBackend, EthosUPartitioner

    # Quantizing has added the settings of its passes to the delegate's own.
    new = {each.key: each for each in EthosUPartitioner(spec).delegation_spec.compile_specs}
    delegate._compile_specs = [new.get(each.key, each) for each in delegate.compile_specs]
    compiled = call_out(EthosUBackend._compile_tosa_flatbuffer, tosa, copy.copy(spec))
    delegate._processed_bytes = getattr(compiled, "processed_bytes", compiled)


def preprocess_through(around: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Have `around(preprocess, partition, compile_specs)` compile, so that it can memoize."""
    return patched(
        "executorch.backends.arm.ethosu:EthosUBackend.preprocess",
        lambda preprocess: staticmethod(lambda program, specs: around(preprocess, program, specs)),
    )


# Programs from `load` may run in several threads, and a patch must be undone in order.
_patching = threading.RLock()


@contextmanager
def convolutions_in_int64() -> Iterator[None]:
    """Cortex-M's reference ops convolve in int32, for which torch has no dilated convolution."""

    def widened(*args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = tree_map_only(Tensor, Tensor.long, (args, kwargs))
        return call_out(conv2d, *args, **kwargs).int()

    def with_widened(functional: Any) -> SimpleNamespace:
        return SimpleNamespace(**vars(functional) | {"conv2d": widened})

    # Only the reference ops get the patch, since other threads may be running float models.
    with _patching, patched("executorch.backends.cortex_m.ops.operators:F", with_widened):
        yield
