"""Models that keep state in a buffer."""

import torch
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn

from installed import EXECUTORCH
from support import describe_failure, only_on

CONVERSIONS = {
    "quantized_decomposed.quantize_per_tensor": 1,
    "quantized_decomposed.dequantize_per_tensor": 1,
}
X = torch.linspace(-1, 1, 8)[None]


class Level(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("level", torch.full((1, 8), start))

    def forward(self, x):
        y = self.linear(x) + self.level
        self.level.copy_(y)
        return y


def test_initial_value_that_the_program_lacks(check):
    result = check(Level(2.0), X, allow=CONVERSIONS)
    assert result.status == "mismatch"
    # The Arm quantizer of older releases folds the buffer into a constant.
    assert result.lost_initial_values + result.lost_buffer_updates == ("level",)
    if EXECUTORCH >= (1, 6):
        assert "InitializedMutableBufferPass(['level'])" in describe_failure(result)


def test_the_runtime_confirms_the_loss_and_the_remedy(check):
    model = nn.Sequential(Level(2.0))
    lost = check(model, X, target="xnnpack")
    assert (lost.lost_initial_values, lost.numerics.matches) == (("0.level",), False)
    assert "InitializedMutableBufferPass(['level'])" in describe_failure(lost)

    passes = [InitializedMutableBufferPass(["level"])]
    kept = check(model, X, target="xnnpack", transform_passes=passes)
    assert (kept.status, kept.warnings) == ("delegated", ())
    assert kept.numerics.comparisons[2].sample == "the example input, in call 3"


def test_initial_zeros_pass_with_a_warning(check):
    result = check(Level(0.0), X, target="xnnpack")
    assert result.status == "delegated"
    assert "The buffer level starts at zero" in " ".join(result.warnings)


def test_a_buffer_that_is_only_written_needs_no_initial_value(check):
    class Remembers(Level):
        def forward(self, x):
            y = self.linear(x)
            self.level.copy_(y)
            return y

    result = check(Remembers(2.0), X, target="xnnpack")
    assert (result.lost_initial_values, result.warnings) == ((), ())


@only_on((1, 6))
def test_a_wrong_update_shows_in_the_second_call(check):
    def stores_the_input(module):
        output, (x,) = module.graph.output_node(), module.graph.find_nodes(op="placeholder")[-1:]
        output.args = ((x, *output.args[0][1:]),)
        return torch.fx.passes.infra.pass_base.PassResult(module, True)

    passes = [stores_the_input, InitializedMutableBufferPass(["level"])]
    result = check(Level(2.0), X, allow=CONVERSIONS, transform_passes=passes)
    layer = result.numerics.first_divergence
    assert (result.status, layer.op) == ("mismatch", "aten.add.Tensor")
    assert layer.sample == "the example input, in call 2"
    assert result.numerics.comparisons[0].matches
