"""`pytest_delegation.check`, on ready findings. test_three_doors.py has it on real ones."""

import inspect
import json
import pickle

import pytest
import torch

from pytest_delegation import Delegation, DelegationSetupError, check
from support import LAYOUT_NAMES
from tiny_models import Conv, Sorts, image

U55 = "ethos-u55-128"

pytestmark = pytest.mark.usefixtures("checked_cases")


def test_one_result_per_target_and_layout():
    results = check(Conv(), image(), target=[U55, "xnnpack"])
    assert [(result.target, result.layout) for result in results] == [
        *((U55, name) for name in LAYOUT_NAMES),
        *(("xnnpack", name) for name in LAYOUT_NAMES if name != "transpose"),
    ]
    assert {(result.model, result.status) for result in results} == {("Conv", "delegated")}


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({}, "fallback"),
        ({"allow": {"aten.sort": 1}, "enabled": True}, "delegated"),
        ({"allow": {"aten.sort": 1}, "max_cycles": 1999}, "over_budget"),
    ],
)
def test_a_failure_is_a_result_and_marker_keys_apply(keys, status):
    (result,) = check(Sorts(), image(), target=U55, layouts="given", **keys)
    assert result.status == status


def test_it_has_the_fixtures_arguments_and_defaults():
    ours = inspect.signature(check).parameters
    _, *fixtures = inspect.signature(Delegation.check).parameters.values()
    assert [ours[parameter.name] for parameter in fixtures] == fixtures


def test_arguments_reach_the_stages(checked_cases):
    recipe = {"quantizer": print, "quantized_io": True, "transform_passes": [], "strict": False}
    keys = {"target": U55, "layouts": "permute", "numerics": "off", "tolerance": 3}
    check(Conv(), (), kwargs={"x": image()}, timeout=7, **recipe, **keys)
    (call,) = checked_cases
    found = {**vars(call.model.recipe), "quantizer": call.method.quantizer}
    assert found == {**recipe, "quantize": True, "lower": None, "gradients": True}
    assert (call.case.layout, call.case.options.numerics, call.case.options.tolerance) == (
        "permute",
        "off",
        3,
    )
    assert call.case.options.timeout == 7


def test_one_generator_serves_every_case(checked_cases):
    data = image(batch=3)
    check(Conv(), image(), calibration=iter(data), target=U55, layouts=["given", "permute"])
    for call in checked_cases:
        assert torch.equal(torch.cat([x for (x,) in call.samples]), data)
    assert len(checked_cases) == 2


def unreadable():
    yield image()
    raise FileNotFoundError("frame_1.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a target"),
        ({"target": "ethos-u55-100"}, "Did you mean 'ethos-u55-128'"),
        ({"target": U55, "layout": "given"}, "Did you mean 'layouts'"),
        ({"target": U55, "calibraton": []}, "Did you mean 'calibration'"),
        ({"target": U55, "layouts": []}, "nothing would be checked"),
        ({"target": U55, "enabled": False}, "nothing would be checked"),
        ({"target": U55, "timeout": "long"}, "timeout must be above 0"),
        ({"target": U55, "fvp": 3}, "fvp must be a path"),
        ({"target": U55, "numerics": "fvp", "fvp": "absent"}, "simulator .* was not found"),
        ({"target": [U55, "xnnpack"], "numerics": "fvp"}, "no FVP for xnnpack"),
        ({"target": [U55, "xnnpack"], "max_sram": 1}, "cannot be measured on xnnpack"),
        ({"target": U55, "calibration": unreadable()}, "FileNotFoundError: frame_1.png"),
    ],
)
def test_misuse_is_refused_before_any_case(checked_cases, arguments, message):
    with pytest.raises(DelegationSetupError, match=message):
        check(Conv(), image(), **arguments)
    assert checked_cases == []


def test_a_status_is_its_string_wherever_it_goes():
    (result,) = check(Sorts(), image(), target=U55, layouts="given")
    status = result.status
    assert (status, f"{status}", repr(status), json.dumps(status)) == (
        "fallback",
        "fallback",
        "'fallback'",
        '"fallback"',
    )
    assert pickle.loads(pickle.dumps(result)) == result
    assert {"fallback": 1}[status] == 1
