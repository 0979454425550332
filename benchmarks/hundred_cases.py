"""A hundred different small lowerings, by the plugin (under pytest) or by the plain recipe.

Each notes the resident memory after it in the file that MEMORY_LOG names.
"""

import gc
import os
from pathlib import Path

import psutil
import pytest
import torch

from scale import scaled
from small_models import KeywordSpotter

CASES = scaled(100, 3)
TARGET = "ethos-u55-128"


def build(seed):
    torch.manual_seed(seed)
    return KeywordSpotter().eval(), torch.randn(1, 1, 49, 10)


def note_memory():
    gc.collect()
    process = psutil.Process()
    resident = sum(each.memory_info().rss for each in [process, *process.children()])
    with Path(os.environ["MEMORY_LOG"]).open("a") as log:
        print(resident, file=log)


@pytest.mark.fully_delegated(TARGET, layouts=["given"])
@pytest.mark.parametrize("seed", range(CASES))
def test_case(delegation, seed):
    assert not delegation.check(*build(seed)).reused
    note_memory()


if __name__ == "__main__":
    from plain_recipe import lower

    for seed in range(CASES):
        lower(*build(seed), TARGET).to_executorch()
        note_memory()
