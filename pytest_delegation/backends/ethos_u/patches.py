"""The two places at which the Arm backend's calls of Vela are intercepted."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from executorch.backends.arm import arm_vela
from executorch.backends.arm.ethosu import EthosUBackend

from ...isolation.blame import call_out


def vela_replaced(main: Callable[[list[str]], None]) -> AbstractContextManager[Any]:
    """Have the backend call `main` in place of Vela's own, for probes too."""
    return patch.object(arm_vela, "vela", SimpleNamespace(main=main))


def delegates_reported(
    report: Callable[[bytes], None], scratch_budget: int | None = None
) -> AbstractContextManager[Any]:
    """Call `report(payload)` right after Vela has compiled a delegate.

    The backend would raise for a delegate over `scratch_budget`. The gate says more about it.
    """
    compile_tosa = EthosUBackend._compile_tosa_flatbuffer

    def compile_and_report(tosa: bytes, compile_spec: Any) -> Any:
        if scratch_budget and getattr(compile_spec, "max_scratch_size", None) == scratch_budget:
            # The backend made this spec for this call alone.
            compile_spec.max_scratch_size = None
        compiled = call_out(compile_tosa, tosa, compile_spec)
        # Plain bytes up to ExecuTorch 1.4.
        report(getattr(compiled, "processed_bytes", compiled))
        return compiled

    return patch.object(EthosUBackend, "_compile_tosa_flatbuffer", staticmethod(compile_and_report))
