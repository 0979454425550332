"""The memory that the Ethos-U delegates of a serialized program need."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ...findings import DelegateMemory, Estimates
from ...placement.roles import Delegate
from .board import Flags, flags_of
from .payload import read_sizes
from .vela_config import read_placement

# What Arm's `aot_arm_compiler` allows a U55 with these settings, unless it is told otherwise.
_DEFAULT_SCRATCH_LIMIT = 2 * 2**20
_DEFAULT_U55 = {
    "--config": "Arm/vela.ini",
    "--system-config": "Ethos_U55_High_End_Embedded",
    "--memory-mode": "Shared_Sram",
}


def memory_of(
    delegates: Sequence[Delegate], estimates: Estimates | None, ini_of: Callable[[Flags], Path]
) -> DelegateMemory:
    """Delegates run one after another, so they share the scratch arena and the cache."""
    sizes = [read_sizes(each.payload) for each in delegates]
    weights = [each.weights for each in sizes]
    settings = [flags_of(each.compile_specs) for each in delegates]
    placements = [read_placement(ini_of(flags), flags) for flags in settings]
    in_sram = [
        None if place is None else size if place.weights_in_sram else 0
        for place, size in zip(placements, weights, strict=True)
    ]
    cache: int | None = 0
    if any(place is None or place.has_cache for place in placements):
        # Only Vela says how much of the cache is used. It is all the SRAM that the NPU then needs.
        cache = estimates.sram_bytes if estimates and all(placements) else None
    return DelegateMemory(
        scratch_bytes=max((each.scratch for each in sizes), default=0),
        cache_bytes=cache,
        state_bytes=sum(each.state for each in sizes),
        weight_bytes=_total(weights),
        sram_weight_bytes=_total(in_sram),
    )


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


def default_limit_warnings(delegates: Sequence[Delegate]) -> list[str]:
    scratch = max((read_sizes(d.payload).scratch for d in delegates if _is_limited(d)), default=0)
    if scratch <= _DEFAULT_SCRATCH_LIMIT:
        return []
    return [
        f"The NPU needs {scratch:,} bytes of scratch memory. Arm's compiler refuses more than "
        f"{_DEFAULT_SCRATCH_LIMIT:,} for a U55 with default settings, and its runner has no more. "
        "Shrink the activations, or say what your board has with EthosU(..., max_scratch_size=...)."
    ]


def _is_limited(delegate: Delegate) -> bool:
    flags = flags_of(delegate.compile_specs)
    has_own_limit = any(spec.key == "max_scratch_size" for spec in delegate.compile_specs)
    is_u55 = "u55" in flags.get("--accelerator-config", "")
    return is_u55 and _DEFAULT_U55.items() <= flags.items() and not has_own_limit
