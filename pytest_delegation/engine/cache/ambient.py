"""The settings of the process that can change a lowering, though no graph shows them."""

import os
import sys
from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .fingerprint import Opaque

_CONFIGS = (
    "torch._dynamo.config",
    "torch._export.config",
    "torch._functorch.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
_VARIABLES = ("TORCH", "PYTORCH_", "EXECUTORCH_", "FLATC_", "ONEDNN_", "DNNL_", "MKL_")
_SMALLEST_FLOAT = 1e-45


def ambient_settings() -> list[object]:
    """Those that the user's export script would share, so that pinning them would be wrong."""
    # Such a mode can change what any op does. `torch.set_default_device` is one.
    if torch.overrides.has_torch_function((torch.empty(0),)) or is_in_torch_dispatch_mode():
        raise Opaque
    attention = torch.backends.cuda
    mkldnn: Any = torch.backends.mkldnn
    return [
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.are_deterministic_algorithms_enabled(),
        # Despite their home, these choose the CPU's attention kernel too.
        (attention.flash_sdp_enabled(), attention.math_sdp_enabled()),
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.quantized.engine,
        # These change how floats are rounded, and so the ranges that calibration finds.
        (mkldnn.enabled, [op.fp32_precision for op in (mkldnn.matmul, mkldnn.conv, mkldnn.rnn)]),
        (torch.get_num_threads(), torch.backends.cpu.get_cpu_capability(), _flushes_denormals()),
        # Upstream rejects much with `assert`.
        sys.flags.optimize,
        [_changed_settings(name) for name in _CONFIGS],
        sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(_VARIABLES) and not name.endswith(("_DIR", "_HOME"))
        ),
    ]


def _flushes_denormals() -> bool:
    return not (torch.tensor(_SMALLEST_FLOAT, dtype=torch.float32) * 1).item()


def _changed_settings(name: str) -> list[str]:
    config = import_module(name)
    return [
        f"{key}={value!r}"
        for key, entry in config._config.items()
        if (value := getattr(config, key)) != entry.default and entry.alias is None
    ]
