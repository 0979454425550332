"""Each rewrite gives the floats of its op, over random shapes and arguments."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx import Interpreter
from torch.utils._pytree import tree_leaves, tree_map

from pytest_delegation.diagnose.ops import ops_of
from pytest_delegation.diagnose.rewrites.registry import REWRITES
from pytest_delegation.execute.graphs.exported import as_module

pytestmark = [pytest.mark.real, pytest.mark.plumbing]


class Draws:
    """Its methods fill in the texts below. `shape` is that of `x`, and `y` has the same."""

    def __init__(self, draw, rank):
        self.draw = draw
        self.shape = (self.n(1, 2), 2 * self.n(1, 2), *(self.n(4, 7) for _ in range(rank - 2)))
        self.channels, self.last = self.shape[1], self.shape[-1]

    def n(self, low, high):
        return self.draw(st.integers(low, high))

    def ns(self, low, high):
        """One for each dimension after the channels."""
        return tuple(self.n(low, high) for _ in self.shape[2:])

    def one(self, *choices):
        return self.draw(st.sampled_from(choices))

    def flag(self):
        return self.one(False, True)

    def real(self, low=0.1, high=2.0):
        return self.n(int(low * 10), int(high * 10)) / 10

    def dim(self):
        return self.n(-len(self.shape), len(self.shape) - 1)

    def dims(self):
        return self.one([1], [-1], [0, 2], [1, -1])

    def resized(self, *sizes):
        self.shape = (*self.shape[:2], *sizes)
        return ""

    @property
    def d(self):
        return f"{len(self.shape) - 2}d"

    def pool(self):
        return f"F.{self.one('avg', 'max')}_pool{self.d}"

    def convolution(self, kind, *more):
        arguments = [self.channels, 2 * self.n(1, 2), self.ns(1, 2), *more]
        arguments += [f"groups={self.n(1, 2)}", f"bias={self.flag()}"]
        return f"nn.{kind}{self.d}({', '.join(map(str, arguments))})"


ALIASED = (
    *("x.swapaxes(1, -1)", "x.divide(y, rounding_mode='floor')", "x.subtract(y, alpha=2)"),
    *("x.clip(max=0.5)", "x.multiply(3)", "torch.special.softmax(x, 1)", "x.unsafe_chunk(2, 1)"),
    "torch.special.round(x, decimals=1)",
)

# By rewrite: the ranks of `x`, and the text of a layer or an expression.
ANY, SPATIAL, FLAT = (3, 4), (3, 4, 5), (2,)
OPS = {
    "relu_as_clamp": (ANY, lambda r: r.one("x.relu()", "nn.ReLU(inplace=True)")),
    "bounded_relu_as_clamp": (ANY, lambda r: r.one("F.relu6(x)", f"nn.Hardtanh(-{r.real()}, 0.7)")),
    "prelu_as_clamps": ((2, *SPATIAL), lambda r: f"nn.PReLU({r.one(1, r.channels)})"),
    "rrelu_as_leaky_relu": (ANY, lambda r: f"nn.RReLU(0.1, {r.real()})"),
    "celu_as_elu": (ANY, lambda r: f"nn.CELU({r.one(1, r.real())})"),
    "selu_as_elu": (ANY, lambda r: "nn.SELU()"),
    "softplus_from_sigmoid": (ANY, lambda r: f"F.softplus(x * 30, {r.one(1, r.real())})"),
    "mish_from_sigmoid": (ANY, lambda r: f"F.mish(x * {r.n(1, 100)})"),
    "log_sigmoid_from_sigmoid": (ANY, lambda r: f"F.logsigmoid(x * {r.n(1, 100)})"),
    "softshrink_as_clamp": (ANY, lambda r: f"nn.Softshrink({r.real()})"),
    "threshold_as_clamp": (ANY, lambda r: "nn.Threshold({0}, {0})".format(r.real(-1, 1))),
    "threshold_as_where": (ANY, lambda r: f"nn.Threshold({r.real(-1, 1)}, {r.real(-2, 2)})"),
    "hardshrink_as_where": (ANY, lambda r: f"nn.Hardshrink({r.real()})"),
    "square_as_product": (ANY, lambda r: "x.square()"),
    "negation_as_product": (ANY, lambda r: "-x"),
    "power_as_exp": (ANY, lambda r: r.one("x.exp2()", f"{r.real()} ** x")),
    "other_base_as_log": (ANY, lambda r: f"x.exp().log{r.one(2, 10)}()"),
    "trunc_from_floor_and_ceil": (ANY, lambda r: f"(x * 3).{r.one('trunc', 'frac', 'fix')}()"),
    "lerp_written_out": (ANY, lambda r: f"x.lerp(y, {r.one(r.real(-1, 2), 'y.sin()')})"),
    "addcmul_written_out": (ANY, lambda r: f"x.addcmul(y, x, value={r.one(1, r.real(-2, 2))})"),
    "hypot_written_out": (ANY, lambda r: "x.hypot(y)"),
    "logaddexp_from_sigmoid": (ANY, lambda r: f"x.logaddexp(y * {r.n(1, 100)})"),
    "attention_written_out": (
        ANY,
        lambda r: f"F.scaled_dot_product_attention(x, y, x, scale={r.one(None, r.real())})",
    ),
    "extreme_of_all": (ANY, lambda r: f"x.{r.one('max', 'min')}()"),
    "extreme_by_halving": (ANY, lambda r: f"x.a{r.one('max', 'min')}({r.dims()}, {r.flag()})"),
    "std_from_variance": (
        ANY,
        lambda r: r.one(
            f"x.std({r.dims()}, keepdim={r.flag()}, correction={r.n(0, 1)})",
            f"x.std({r.dims()}, {r.flag()})",
            "x.std()",
        ),
    ),
    "logsumexp_written_out": (ANY, lambda r: f"(x * 50).logsumexp({r.dims()}, {r.flag()})"),
    "product_of_slices": (
        ANY,
        lambda r: r.one(f"x.prod({r.dim()}, {r.flag()})", f"x.cumprod({r.dim()})"),
    ),
    "diff_of_slices": (ANY, lambda r: f"x.diff(dim={r.one(1, 2, -1)})"),
    "distance_written_out": (ANY, lambda r: f"F.pairwise_distance(x, y, 2, 0.1, {r.flag()})"),
    "instance_norm_as_group_norm": (
        SPATIAL,
        lambda r: f"nn.InstanceNorm{r.d}({r.channels}, {r.real()}, affine={r.flag()})",
    ),
    "rms_norm_written_out": (
        ANY,
        lambda r: f"nn.RMSNorm({r.shape[-r.n(1, 2) :]}, {r.one(None, 0.1)}, {r.flag()})",
    ),
    "batch_norm_written_out": (
        SPATIAL,
        lambda r: f"nn.BatchNorm{r.d}({r.channels}, {r.real()}, affine={r.flag()})",
    ),
    "normalize_written_out": (ANY, lambda r: f"F.normalize(x, 2, {r.dim()}, {r.one(1e-12, 2)})"),
    "normalize_in_steps": (ANY, lambda r: f"F.normalize(x, 2, {r.dim()}, {r.one(1e-12, 2)})"),
    "normalize_apart": (ANY, lambda r: f"F.normalize(x, 2, {r.dim()}, {r.one(1e-12, 2)})"),
    "response_norm_with_2d_pool": (
        (4, 5),
        lambda r: f"nn.LocalResponseNorm({r.n(1, 4)}, {r.real()}, {r.real()}, {r.real()})",
    ),
    "pool_with_stride": ((4,), lambda r: f"F.max_pool2d(x, {r.ns(1, 3)})"),
    "pool_as_adaptive": ((4,), lambda r: f"F.avg_pool2d(x, {r.shape[2:]}, {r.n(1, 9)})"),
    "pool_as_reduction": (
        SPATIAL,
        lambda r: r.one(f"{r.pool()}(x, {r.shape[2:]})", f"nn.AdaptiveMaxPool{r.d}(1)"),
    ),
    "smaller_pools": (
        ANY,
        lambda r: (
            r.one(
                f"{r.pool()}(x, {tuple(r.one(4, 6, 9) for _ in r.shape[2:])})",
                f"nn.AdaptiveMaxPool{r.d}({r.one(2, 3)})",
            )
            + r.resized(*(r.one(12, 18, 13) for _ in r.shape[2:]))
        ),
    ),
    "pool_in_2d": (
        (3,),
        lambda r: r.one(
            f"nn.MaxPool1d(2, {r.n(1, 3)}, {r.n(0, 1)}, {r.n(1, 2)})",
            f"nn.AvgPool1d(3, {r.n(1, 3)}, {r.n(0, 1)}, count_include_pad={r.flag()})",
        ),
    ),
    "pool_then_slice": (ANY, lambda r: f"{r.pool()}(x, {r.ns(1, 3)}, {r.ns(3, 5)})"),
    "pool_then_reshape": (ANY, lambda r: f"{r.pool()}(x, {r.ns(1, 3)}, {r.ns(3, 5)})"),
    "pool_3d_as_2d": ((5,), lambda r: f"{r.pool()}(x, {r.ns(1, 3)}, {r.ns(1, 3)})"),
    "lp_pool_of_squares": ((4,), lambda r: f"nn.LPPool2d(2, {r.ns(1, 3)}, {r.one(None, 1)})"),
    "padded_first": (
        ANY,
        lambda r: r.one(
            r.convolution("Conv", r.ns(4, 5), r.ns(1, 3), r.ns(1, 2)),
            r.convolution("Conv", 1, "'same'", r.ns(1, 3)),
        ),
    ),
    "conv3d_as_2d": ((5,), lambda r: r.convolution("Conv", r.ns(1, 3), r.ns(0, 2))),
    "transposed_as_convolution": (
        SPATIAL,
        lambda r: r.one(
            r.convolution("ConvTranspose", r.ns(2, 4), r.ns(0, 1), r.ns(0, 1)),
            r.convolution("ConvTranspose", r.ns(1, 2), f"dilation={r.ns(1, 2)}"),
        ),
    ),
    "unfold_as_convolution": (
        (4,),
        lambda r: f"nn.Unfold({r.ns(1, 2)}, {r.ns(1, 2)}, {r.ns(0, 2)}, {r.ns(1, 3)})",
    ),
    "fold_as_convolution": (
        (4,),
        lambda r: "F.fold(F.unfold(x, {0}), x.shape[2:], {0})".format(
            f"{r.ns(1, 2)}, {r.ns(1, 2)}, {r.ns(0, 2)}, {r.ns(1, 3)}"
        ),
    ),
    "nearest_by_repeating": (
        SPATIAL,
        lambda r: f"nn.Upsample(None, {r.ns(1, 3)}, {r.one('nearest', 'nearest-exact')!r})",
    ),
    "bilinear_as_blur": ((4,), lambda r: f"nn.Upsample(None, {r.one(2, 4, 8)}, 'bilinear')"),
    "resize_by_matrices": (
        ANY,
        lambda r: "nn.Upsample({}, mode={})".format(
            r.one(r.ns(2, 12), f"scale_factor={r.real(0.5, 3)}"),
            r.one(
                "'nearest'",
                "'nearest-exact'",
                f"{r.one('bilinear', 'bicubic') if r.d == '2d' else 'linear'!r}, "
                f"align_corners={r.flag()}",
            ),
        ),
    ),
    "pool_without_ceil_mode": (
        (4,),
        lambda r: f"F.max_pool2d(x.relu(), {r.ns(2, 4)}, {r.ns(1, 3)}, {r.ns(0, 1)}, 1, True)",
    ),
    "by_its_usual_name": (ANY, lambda r: r.one(*ALIASED)),
    "one_bound_as_clamp": (
        ANY,
        lambda r: f"x.clamp_{r.one('min', 'max')}({r.one('y', r.real(-1, 1))})",
    ),
    "extreme_of_two": (ANY, lambda r: f"x.{r.one('max', 'min', 'fmax', 'fmin')}(y)"),
    "shorthand_written_out": (
        (3,),
        lambda r: r.one("torch.rsub(x, y)", "torch.special.erfc(x)", "x[0, 0].ger(y[0, :, 0])"),
    ),
    "transposed_as_permutation": (
        ANY,
        lambda r: r.one("x.mT", "x.mH", "x.T", "x.adjoint()", "x.flatten(1).H"),
    ),
    "shape_as_reshape": (
        (2, 3),
        lambda r: r.one("x.ravel()", "x.mT.reshape_as(y)", "torch.atleast_3d(x[0])"),
    ),
    "broadcast_as_expand": (
        ANY,
        lambda r: r.one("x[:, :1].expand_as(y)", "torch.broadcast_tensors(x[:, :1], y)"),
    ),
    "stack_as_cat": (
        (2, 3, 4),
        lambda r: "torch.{0}stack([x{1}, y{1}])".format(
            r.one("v", "h", "d", "row_", "column_"), r.one("", "[0]")
        ),
    ),
    "sections_as_split": (
        ANY,
        lambda r: r.one(
            f"x.tensor_split({r.one(3, [1, 3])}, {r.one(2, -1)})", "x.hsplit(2)", "x.dsplit([2])"
        ),
    ),
    "narrow_as_slice": (
        ANY,
        lambda r: f"x.narrow{r.one('', '_copy')}({r.one(2, -1)}, {r.one(0, 2, -2)}, 2)",
    ),
    "flip_as_slices": (ANY, lambda r: r.one(f"x.flip({r.dims()})", "x.fliplr()", "x.flipud()")),
    "rotation_as_slices": (ANY, lambda r: f"x.rot90({r.n(-3, 5)}, {r.one((1, 2), (-1, 0))})"),
    "roll_as_slices": (ANY, lambda r: f"x.roll(({r.n(-9, 9)}, {r.n(-9, 9)}), (1, -1))"),
    "fixed_index_as_slices": (
        ANY,
        lambda r: r.one(
            f"x[:, :, [{r.n(-4, 3)}, 0, {r.n(-4, 3)}]]",
            f"x.index_select({r.one(2, -1)}, torch.tensor([{r.n(0, 3)}, 1]))",
        ),
    ),
    "step_from_reshape": (
        ANY,
        lambda r: f"x[{r.one('...', ':, :')}, {r.one('', 1, -3)}:{r.one('', -1)}:{r.n(2, 4)}]",
    ),
    "windows_as_slices": (ANY, lambda r: f"x.unfold({r.one(2, -1)}, {r.n(1, 4)}, {r.n(1, 3)})"),
    "triangle_as_mask": (ANY, lambda r: f"x.tri{r.one('l', 'u')}({r.n(-2, 2)})"),
    "diagonal_as_slices": (ANY, lambda r: f"x.diagonal(0, *{r.one((-2, -1), (-1, -2))})"),
    "pad_from_slices": (
        SPATIAL,
        lambda r: (
            f"F.pad(x, {r.ns(0, 3) + r.ns(0, 3)}, {r.one('reflect', 'replicate', 'circular')!r})"
        ),
    ),
    "negative_pad_as_slice": (ANY, lambda r: f"F.pad(x, {r.ns(-1, 0) + r.ns(-2, 0)})"),
    "shuffle_as_transpose": (SPATIAL, lambda r: f"nn.ChannelShuffle({r.n(1, 2)})"),
    "layers_from_linear": (
        (3,),
        lambda r: "nn.{}({}, 3, {}, bias={}, batch_first={}{})".format(
            kind := r.one("GRU", "LSTM", "RNN"),
            *(r.last, r.n(1, 2), r.flag(), r.flag()),
            r.one("", ", nonlinearity='relu'") * (kind == "RNN"),
        ),
    ),
    "cell_from_linear": (
        FLAT,
        lambda r: (
            f"nn.{r.one('GRU', 'LSTM', 'RNN')}Cell({r.last}, {r.last}, {r.flag()})"
            + r.one("", " with state")
        ),
    ),
    "positions_as_slice": (
        (3,),
        lambda r: f"F.embedding(torch.arange({r.one('3', '1, 4')}), x[0].T)",
    ),
    "grid_computed_once": (
        (4,),
        lambda r: r.one(
            f"x + torch.arange({r.n(0, 3)}, 99)[:{r.last}] * {r.real()}",
            "x * torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing='ij')[1].float()",
            f"x - torch.linspace(0, {r.real()}, {r.last}).view(1, -1)",
        ),
    ),
}


class Drawn(nn.Module):
    def __init__(self, text):
        super().__init__()
        text, self.has_state, _ = text.partition(" with state")
        self.is_layer = text.startswith("nn.")
        names = {"torch": torch, "F": F, "nn": nn}
        self.op = eval(text if self.is_layer else f"lambda x, y: {text}", names)
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.is_floating_point():
                tensor.data.uniform_(0.1, 1).mul_(
                    torch.randn(tensor.shape).sign() if tensor.ndim > 1 else 1
                )

    def forward(self, x, y):
        if self.has_state:
            return self.op(x, (y, -y) if isinstance(self.op, nn.LSTMCell) else y)
        return self.op(x) if self.is_layer else self.op(x, y)


class Recorder(Interpreter):
    def __init__(self, module):
        super().__init__(module)
        self.values = {}

    def run_node(self, node):
        value = super().run_node(node)
        self.values[node] = tree_map(lambda t: t.clone() if torch.is_tensor(t) else t, value)
        return value


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda rewrite: rewrite.write.__name__)
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_rewrite_gives_the_floats_of_its_op(rewrite, data):
    ranks, write = OPS[rewrite.write.__name__]
    draws = Draws(data.draw, data.draw(st.sampled_from(ranks)))
    torch.manual_seed(0)
    model = Drawn(write(draws)).eval()
    inputs = torch.randn(draws.shape), torch.randn(draws.shape)
    module = as_module(torch.export.export(model, inputs, strict=False))
    found = [(op, code) for op in ops_of(module.graph) if (code := rewrite.code_for(op))]
    assume(found)

    op, code = found[-1]
    recorder = Recorder(module)
    with torch.no_grad():
        recorder.run(*inputs, enable_io_processing=False)
        names = {"torch": torch, "F": F, **tree_map(recorder.values.get, op.tensors)}
        exec("\n".join(code.definitions), names)
        actual = tree_leaves(eval(code.expression, names))
    expected = tree_leaves(recorder.values[op.result])[: len(actual)]
    expected = [each.float() for each in expected]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
