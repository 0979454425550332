"""Programs whose input sizes may change from call to call."""

import pytest
import torch
from torch import nn
from torch.export import Dim, ShapesCollection

from pytest_delegation import DelegationError, DelegationSetupError, assert_fully_delegated
from pytest_delegation.execute.graphs.exported import SizeRange
from pytest_delegation.execute.runtime import to_executorch
from pytest_delegation.model.data import spooled
from pytest_delegation.model.example import Inputs, at_extreme_sizes, dims_of_argument
from small_models import Detector
from support import flatc_found, only_on, ops, replay
from tiny_models import Conv, image

BATCH, HEIGHT = Dim("batch", min=1, max=5), Dim("height", min=4, max=20)
SHAPES = {"x": {0: BATCH, 2: HEIGHT}}
COMPARED = [
    "the example input",
    "the example at its smallest size, (1, 3, 4, 8)",
    "the example at its largest size, (5, 3, 20, 8)",
]


def samples(result):
    return [comparison.sample for comparison in result.numerics.comparisons]


def lowered(model, x, shapes):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    with flatc_found():
        return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])


@pytest.mark.real
@pytest.mark.essential
def test_the_smallest_and_the_largest_size_are_compared(run):
    code = """
        from torch.export import Dim
        @marked("xnnpack", layouts=["channels_last"])
        def test_a(delegation):
            dims = {0: Dim("batch", min=1, max=5), 2: Dim("height", min=4, max=20)}
            delegation.check(Conv(), image(2), dynamic_shapes={"x": dims})
    """
    (case,) = run(code).cases
    assert (case["status"], case["warnings"]) == ("delegated", [])
    assert [each["sample"] for each in case["numerics"]["comparisons"]] == COMPARED
    assert case["program_inputs"][0]["shape"] == [5, 3, 20, 8]


class Scales(Conv):
    def __init__(self, by=None):
        super().__init__()
        self.by = by

    def forward(self, x):
        return self.conv(x) * (self.by or x.shape[0])


def test_a_fault_at_other_sizes_alone_is_caught(check):
    model, baked = Scales(), Scales(by=2.0)
    baked.load_state_dict(model.state_dict())
    result = check(model, image(2), target="xnnpack", lower=lambda _, x: lowered(baked, x, SHAPES))
    assert result.status == "mismatch"
    assert [c.sample for c in result.numerics.comparisons if c.is_fault] == COMPARED[1:]


class Merges(nn.Linear):
    def forward(self, x):
        return super().forward(x.reshape(x.shape[0] * x.shape[1], 8))


@pytest.mark.real
def test_arithmetic_on_sizes_is_no_fallback(tmp_path):
    edge = lowered(Merges(8, 4), torch.randn(2, 3, 8), ({0: BATCH},))
    assert {"sym_size", "mul"} <= {
        node.name[:8].rstrip("_1") for node in edge.exported_program().graph.nodes
    }
    with pytest.raises(DelegationError) as caught:
        assert_fully_delegated(edge, target="xnnpack")
    assert ops(caught.value.result) == ["aten.view_copy.default"]
    (tmp_path / "a.pte").write_bytes(to_executorch(edge).buffer)
    result = assert_fully_delegated(
        tmp_path / "a.pte", target="xnnpack", allow={"aten.view_copy": 1}
    )
    assert "aten::sym_size.int" in result.kernels


@pytest.mark.plumbing
def test_an_exported_program_keeps_its_ranges_where_the_target_can(check):
    program = torch.export.export(Conv(), (image(2),), dynamic_shapes=SHAPES)
    assert samples(check(program, None, target="xnnpack", quantize=False)) == COMPARED
    result = check(program, None, numerics="off")
    assert result.status == "delegated"
    assert "ethos-u55-128 needs static ones" in result.warnings[0]


@pytest.mark.plumbing
def test_accuracy_is_judged_on_samples_of_any_size(check):
    def metric(model):
        return model(torch.ones(7, 3, 9, 8)).shape[2]

    data = {"evaluation": [torch.randn(3, 3, 9, 8)], "metric": metric, "numerics": "off"}
    result = check(Detector().eval(), image(2), target="xnnpack", dynamic_shapes=SHAPES, **data)
    ruined = [output.name for output in result.accuracy.outputs if output.sqnr_db < 3]
    assert (result.status, ruined) == ("degraded", ["output 0, channels 4-9"])
    assert result.accuracy.metric_quantized == 9


@only_on((1, 6))
def test_a_range_that_lowering_narrows_fails(check, tmp_path):
    options = {"dynamic_shapes": ({0: Dim("batch", max=32)},), "artifacts": tmp_path}
    result = check(Conv(), image(2), target="xnnpack", **options)
    assert "up to shape (15, 3, 6, 8), and its dynamic shapes promise (32," in result.error.message
    assert result.batch_one_passes is None
    assert "resize a bounded tensor" in replay(tmp_path).stderr


@only_on((1, 6))
def test_a_range_without_a_max_or_with_too_low_a_min(check):
    shapes = ({0: Dim("batch"), 2: Dim.AUTO(min=1, max=9)},)
    model = nn.Conv2d(3, 2, 2).eval()
    result = check(model, image(2), target="xnnpack", quantize=False, dynamic_shapes=shapes)
    assert "fails on the example at its smallest size, (1, 3, 1, 8)" in result.error.message
    assert "Dim 0 of input 0 has no max" in result.warnings[0]


@pytest.mark.plumbing
def test_a_lower_min_is_not_served_from_the_cache(check):
    model, x, options = nn.Linear(8, 4).eval(), torch.randn(3, 8), {"target": "xnnpack"}
    for least in (2, 1):
        result = check(model, x, dynamic_shapes=({0: Dim.AUTO(min=least, max=5)},), **options)
        assert f"the example at its smallest size, ({least}, 8)" in samples(result)


@only_on((1, 6))
def test_fixes_and_shrinking(check):
    model = nn.Sequential(nn.Linear(8, 4), nn.Softshrink()).eval()
    options = {"dynamic_shapes": ({0: BATCH},), "fixes": True, "shrink": True}
    result = check(model, torch.randn(2, 8), target="xnnpack", **options)
    assert result.shrunk.ops == ("aten.softshrink.default",)
    assert [(fix.summary, fix.status) for fix in result.fixes] == [
        ("softshrink as a clamp", "delegated")
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "ethos-u55-128"}, "ethos-u55-128 needs static shapes"),
        ({"target": "cortex-m55"}, "cortex-m55 needs static shapes"),
        ({"target": "vgf"}, "vgf needs static shapes"),
        ({"dynamic_shapes": {"y": {0: BATCH}}}, r"does not fit the inputs.*\['x'\]"),
        ({"dynamic_shapes": {"x": {7: BATCH}}}, "has no dim 7"),
        ({"dynamic_shapes": "x"}, "does not fit the inputs"),
        ({"lower": lambda model, x: None}, "dynamic_shapes would go unused"),
        ({"calibration": [torch.randn(2, 3, 21, 8)]}, "only between their min and max"),
        ({"calibration": [torch.randn(3, n, 8) for n in (5, 6)]}, "cannot share a batch"),
    ],
)
def test_misuse(start_check, options, message):
    with pytest.raises(DelegationSetupError, match=message):
        start_check(Conv(), image(2), **{"target": "xnnpack", "dynamic_shapes": SHAPES, **options})


class Nested(nn.Module):
    def forward(self, pair, *, scale, mask): ...


def test_every_form_of_the_argument_gives_the_same_dims(start_check, checked_cases):
    pair, kwargs = [image(2), image(2)], {"mask": image(2), "scale": 2}
    collection = ShapesCollection()
    collection[pair[1]], collection[kwargs["mask"]] = {0: BATCH}, {2: HEIGHT}
    by_name = {"mask": {2: HEIGHT}, "scale": None, "pair": [None, {0: BATCH, 1: Dim.STATIC}]}
    by_position = ([None, (BATCH, 3, None, None)], None, {2: HEIGHT})
    model = type("Conv", (Nested,), {})()
    for shapes in (by_name, by_position, collection):
        start_check(model, pair, kwargs=kwargs, target="xnnpack", dynamic_shapes=shapes)
        assert checked_cases[-1].method.dynamic_dims == [{}, {0: BATCH}, {2: HEIGHT}]


@pytest.mark.parametrize(
    ("data", "shapes"),
    [
        ([torch.ones(3, 3, 9, 8), torch.ones(1, 3, 4, 8)], [(3, 3, 9, 8), (1, 3, 4, 8)]),
        ([torch.ones(6, 3, 9, 8)], [(2, 3, 9, 8)] * 3),
        (torch.ones(4, 3, 9, 8), [(2, 3, 9, 8)] * 2),
    ],
    ids=["within the range", "a batch beyond it", "stacked"],
)
def test_samples_keep_their_sizes(data, shapes):
    example = Inputs.of(image(2))
    with spooled(data, Conv(), example, dims=dims_of_argument(SHAPES, Conv(), example)) as spool:
        assert [sample.tensors[0].shape for sample in spool] == shapes


def test_a_resized_example_keeps_its_values_and_its_dim_order():
    x = image(2).to(memory_format=torch.channels_last)
    resized = at_extreme_sizes(Inputs.of(x), [{0: BATCH}], [{0: SizeRange(1, 5)}])
    smallest, largest = (sample.tensors[0] for sample in resized.values())
    assert torch.equal(smallest, x[:1])
    assert torch.equal(largest, x[[0, 1, 0, 1, 0]])
    assert largest.is_contiguous(memory_format=torch.channels_last)
