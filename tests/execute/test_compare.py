"""The one comparison that every check uses."""

import math

import pytest
import torch

from pytest_delegation.execute.compare import Tolerance, agree, compare

NAN = math.nan


@pytest.mark.parametrize(
    ("expected", "actual", "tolerance", "off", "largest"),
    [
        ([1, 100], [2, 101], Tolerance(), 2, 1),
        ([1, 100], [2, 101], Tolerance(absolute=1), 0, 1),
        ([1, 100], [2, 101], Tolerance(relative=0.01), 1, 1),
        ([1, 100], [2, 101], Tolerance(share_of_peak=0.01), 0, 1),
        ([NAN, math.inf], [NAN, math.inf], Tolerance(), 0, 0),
        ([NAN, 0.0], [0.0, NAN], Tolerance(absolute=1e9), 2, math.inf),
        ([math.inf, 1.0], [5.0, 3.0], Tolerance(share_of_peak=1), 2, math.inf),
        ([1j], [2j], Tolerance(), 1, 1),
        ([1, 2], [[1, 2]], Tolerance(absolute=9), 2, math.inf),
        ([], [], Tolerance(), 0, 0),
    ],
)
def test_tensors(expected, actual, tolerance, off, largest):
    found = compare(torch.tensor(expected), torch.tensor(actual), tolerance)
    assert (found.elements_off, found.largest) == (off, largest)


def test_other_values_have_to_be_equal():
    assert [agree(3, 3), agree(None, None)] == [True, True]
    assert [agree(3, 4), agree(3, torch.tensor(3))] == [False, False]
