"""Whether running each CPU op alone finds what running the whole program finds, and no more.

python benchmarks/cpu_kernels.py [--only TEXT]

Only each model's first layer is delegated, to XNNPACK, so the host can run the whole `.pte`.
"""

import argparse
from collections import Counter

import torch
from executorch.backends.xnnpack.partition.config import gemm_configs
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

from pytest_delegation import Backend, check
from swept_ops import Swept, swept_ops

STEM = [gemm_configs.ConvolutionConfig, gemm_configs.LinearConfig]
TARGET = Backend("stem", partitioner=lambda: XnnpackPartitioner(configs=STEM))


def outcome_of(result):
    if result.memory is None or result.missing_kernels or not result.delegates:
        return "not judged"
    works = result.numerics is not None and result.numerics.matches
    if works:
        return "false alarm" if result.device_faults else "works"
    return "found" if result.device_faults else "missed"


def sweep(ops):
    counts = Counter()
    for text, shape in ops:
        torch.manual_seed(0)
        layouts = ["contiguous", "channels_last"] if len(shape) == 4 else ["contiguous"]
        model, example = Swept(text, shape), torch.randn(shape)
        for result in check(model, example, target=TARGET, layouts=layouts, fixes=False):
            counts[outcome := outcome_of(result)] += 1
            if outcome != "works":
                ops_at_fault = ", ".join(dict.fromkeys(f.op for f in result.device_faults))
                print(f"{outcome:<13}{result.layout:<15}{text}  {ops_at_fault}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", help="the ops whose text holds this")
    only = parser.parse_args().only or [""]
    sweep([op for op in swept_ops() if any(text in op[0] for text in only)])
