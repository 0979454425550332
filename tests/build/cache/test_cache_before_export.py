"""The key that needs no export misses, or steps aside, whenever export could find otherwise."""

import enum
import gc
import importlib
import logging
import math
import os
import re
import sys
import threading
import weakref
from collections import OrderedDict, deque
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.utils.checkpoint import checkpoint

from mlperf_tiny import ARCHITECTURES
from pytest_delegation import DelegationSetupError
from pytest_delegation.build import producers
from pytest_delegation.build.cache import eager_run
from pytest_delegation.build.cache.dependencies import Dependencies
from pytest_delegation.build.cache.eager_run import describe_model
from pytest_delegation.core.errors import Uncacheable
from pytest_delegation.model.example import Inputs
from pytest_delegation.model.model import private_copy
from support import ROOT
from tiny_models import Conv, image

pytestmark = pytest.mark.plumbing

SORTS = False
PER_CHANNEL = False
CHECKPOINT = Path("runs/best.pt")
helper = None
log = logging.getLogger(__name__)


def sort(x):
    return x.sort().values


class Knobs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.relu = nn.ReLU()
        self.sorts = False

    def finish(self, x):
        return x

    def forward(self, x):
        x = helper.adjust(self.relu(self.linear(x)))
        return self.finish(sort(x) if SORTS or self.sorts else x)


@pytest.fixture
def write_helper(tmp_path, monkeypatch):
    def write(returned):
        (tmp_path / "cache_helper.py").write_text(f"def adjust(x):\n    return {returned}\n")
        sys.modules.pop("cache_helper", None)
        monkeypatch.setitem(globals(), "helper", importlib.import_module("cache_helper"))

    monkeypatch.syspath_prepend(tmp_path)
    return write


@pytest.fixture
def exports(monkeypatch):
    monkeypatch.setattr(producers, "export_methods", spy := Mock(wraps=producers.export_methods))
    return spy


CHANGES = {
    "a global": lambda it: it.patch.setitem(globals(), "SORTS", True),
    "a helper in another file": lambda it: it.write_helper("x.sort().values"),
    "a patched method": lambda it: it.patch.setattr(Knobs, "finish", lambda self, x: sort(x)),
    "a method of torch": lambda it: it.patch.setattr(nn.ReLU, "forward", lambda self, x: sort(x)),
    "a hook": lambda it: it.model.relu.register_forward_hook(lambda module, args, x: sort(x)),
    "a plain attribute": lambda it: setattr(it.model, "sorts", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_miss_after_a_change(check, write_helper, exports, monkeypatch, change):
    write_helper("x")
    model, x = Knobs().eval(), torch.randn(1, 4)
    assert check(model, x).status == "delegated"
    exports.reset_mock()
    assert (check(model, x).reused, exports.called) == (True, False)
    CHANGES[change](SimpleNamespace(model=model, patch=monkeypatch, write_helper=write_helper))
    assert check(model, x).status == "fallback"


def test_miss_after_a_change_of_code_that_only_export_runs(check, write_helper):
    class Exports(Conv):
        def forward(self, x):
            return helper.adjust(self.conv(x)) if torch.compiler.is_exporting() else self.conv(x)

    model, x = Exports().eval(), image()
    write_helper("x")
    assert check(model, x).status == "delegated"
    write_helper("x.sort().values")
    assert check(model, x).status == "fallback"


def test_layouts_with_equal_strides_share_one_export(check, make_session, exports):
    model, x, session = Conv().eval(), image(), make_session()
    for layout in ("given", "contiguous", "repacked"):
        result = check(model, x, layout=layout, session=session)
        assert (result.status, result.layout) == ("delegated", layout)
    assert exports.call_count == 1


def test_a_failure_of_export_is_not_stored(check, exports):
    model = calling(lambda x: x if x.sum() > 0 else -x)
    assert [check(model, torch.ones(1, 4)).error.stage for _ in range(2)] == ["export"] * 2
    assert exports.call_count == 2


def production_quantizer(spec):
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    config = get_symmetric_quantization_config(is_per_channel=PER_CHANNEL)
    return EthosUQuantizer(spec).set_global(config)


def test_a_quantizer_function_is_in_the_key(check, exports, monkeypatch):
    model, x = Conv().eval(), image()
    with_quantizer = partial(check, model, x, quantizer=production_quantizer)
    per_tensor = with_quantizer()
    assert (with_quantizer().reused, exports.call_count) == (True, 1)
    monkeypatch.setitem(globals(), "PER_CHANNEL", True)
    assert with_quantizer().accuracy != per_tensor.accuracy


def test_a_quantizer_function_may_name_a_scheme():
    def quantizer_with(scheme):
        return lambda spec: (production_quantizer(spec), scheme)

    schemes = (torch.per_tensor_affine, torch.per_tensor_symmetric, torch.per_tensor_affine)
    affine, symmetric, again = (Dependencies(quantizer_with(scheme)).digest for scheme in schemes)
    assert affine == again != symmetric


def test_a_quantizer_function_with_side_effects_is_always_called(check):
    model, x, notes = Conv().eval(), image(), []

    def quantizer(spec):
        notes.append("called")
        return production_quantizer(spec)

    for _ in range(2):
        notes.clear()
        check(model, x, quantizer=quantizer)
        assert notes == ["called"]


def test_every_method_of_a_users_quantizer_counts(monkeypatch):
    """Upstream calls them, and no eager run would show which."""

    class Own:
        def annotate(self, model):
            return model

    before = Dependencies(lambda spec: Own()).digest
    monkeypatch.setattr(Own, "annotate", lambda self, model: None)
    assert Dependencies(lambda spec: Own()).digest != before


class Calls(nn.Module):
    def forward(self, x):
        return self.function(x)


def calling(function, **attributes):
    model = Calls().eval()
    vars(model).update(function=function, **attributes)
    return model


def key(model, x=None):
    x = torch.ones(2, 4) if x is None else x
    return describe_model(model, Inputs.of(x), ROOT)


@dataclass(frozen=True)
class Config:
    scale: float


class Frozen(nn.Linear):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)

    def save(self):
        torch.save(self, os.environ["CHECKPOINT"])


def with_closure(value):
    return calling(lambda x: x if value is None else x + 0)


def with_default(value):
    return calling(lambda x, unused=value: x)


def with_class_attribute(value):
    class Holder:
        flag = value

    return calling(lambda x: x if Holder.flag else -x)


def tied(is_tied):
    first = torch.ones(4)
    return calling(torch.relu, first=first, second=first[:] if is_tied else first.clone())


def allowed_in_graph(is_allowed):
    def function(x):
        return x

    return calling(torch.compiler.allow_in_graph(function) if is_allowed else function)


# Each pair runs the same ops on the same values, so only what the model reaches tells it apart.
UNSEEN_IN_THE_RUN = {
    "a closure": (with_closure, 1, 2),
    "a type": (with_closure, 1, True),
    "a NumPy value": (with_closure, np.float32(1), np.float32(2)),
    "a dataclass": (with_closure, Config(1), Config(2)),
    "a partial": (with_closure, partial(max, 1), partial(max, 2)),
    "an order": (with_closure, OrderedDict(a=1, b=1), OrderedDict(b=1, a=1)),
    "a tensor's strides": (with_closure, torch.ones(2, 2), torch.ones(2, 2).T),
    "a function that is not called": (with_closure, torch.relu, torch.tanh),
    "a default": (with_default, 1, 2),
    "a class attribute": (with_class_attribute, 1, 2),
    "shared storage": (tied, False, True),
    "allow_in_graph": (allowed_in_graph, False, True),
    "a module's name": (lambda name: nn.Sequential(OrderedDict({name: nn.ReLU()})), "a", "b"),
    "training mode": (lambda mode: nn.ReLU().train(mode), False, True),
}


@pytest.mark.parametrize("part", UNSEEN_IN_THE_RUN)
def test_the_key_covers(part):
    build, one, other = UNSEEN_IN_THE_RUN[part]
    assert key(build(one)) == key(build(one)) != key(build(other))


def test_the_key_covers_a_patch_of_torch_by_torch(monkeypatch):
    before = key(nn.ReLU())
    monkeypatch.setattr(torch, "relu", torch.abs)
    assert key(nn.ReLU()) != before


SOUND = {
    **{make.__name__: (make, make.input_shape) for make in ARCHITECTURES},
    "LSTM": (lambda: nn.LSTM(4, 4), (3, 1, 4)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (1, 3, 4)),
    "a method that is never called": (lambda: Frozen(4, 4), (1, 4)),
    "checkpointing": (lambda: calling(lambda x: x if x.ndim else checkpoint(sort, x)), (1, 4)),
    "math": (lambda: calling(lambda x: sum(x / math.sqrt(n) for n in range(1, 3))), (1, 4)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_model_that_is_built_again_has_the_same_key(name):
    make, shape = SOUND[name]
    keys = set()
    for _ in range(2):
        torch.manual_seed(0)
        keys.add(key(make().eval(), torch.ones(shape)))
    assert len(keys) == 1


def raises_in_export(x):
    try:
        x.data_ptr()
    except RuntimeError:
        return True
    return False


def imports_to_ask(x):
    from torch import compiler

    return compiler.is_exporting()


# None of them holds in an eager run.
WAYS_TO_TELL_EXPORT = {
    "is_exporting": lambda x: torch.compiler.is_exporting(),
    "a fake tensor": lambda x: isinstance(x, FakeTensor),
    "type": lambda x: type(x) is not torch.Tensor,
    "hasattr": lambda x: hasattr(x, "fake_mode"),
    "the gradient mode": lambda x: torch.is_grad_enabled(),
    "except": raises_in_export,
    "an import": imports_to_ask,
}


@pytest.mark.parametrize("way", WAYS_TO_TELL_EXPORT)
def test_the_key_covers_a_branch_that_only_export_takes(monkeypatch, way):
    is_export = WAYS_TO_TELL_EXPORT[way]
    model = calling(lambda x: sort(x) if is_export(x) and SORTS else x)
    before = key(model)
    assert key(model) == before
    monkeypatch.setitem(globals(), "SORTS", True)
    assert key(model) != before


class Settings:
    level = 1

    def __init__(self):
        self.made_with = SORTS

    def by_its_name(self):
        return SORTS

    def by_a_computed_name(self):
        return 1


SETTINGS = Settings()
VARIABLE = ContextVar("variable", default=1)
THIS_MODULE = sys.modules[__name__]
QUEUE = deque([1])


def sets(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value)


def pass_on(value):
    return value


flips_the_global = sets(THIS_MODULE, "SORTS", True)
# What such a branch reads, and a change to that.
READ_IN_EXPORT_ALONE = {
    "getattr": (lambda: getattr(SETTINGS, "by_its_name")(), flips_the_global),  # noqa: B009
    "a computed name": (
        lambda: getattr(SETTINGS, "by_a_" + str(Path("computed_name")))(),
        sets(Settings, "by_a_computed_name", lambda self: 2),
    ),
    "__dict__": (lambda: SETTINGS.__dict__, sets(SETTINGS, "made_with", 2)),
    "a class attribute": (lambda: vars(type(SETTINGS)), sets(Settings, "level", 2)),
    "a constructor": (lambda: Settings(), flips_the_global),
    "a module as a value": (lambda: pass_on(THIS_MODULE).SORTS, flips_the_global),
    "the environment": (lambda: os.getenv("SORT"), lambda patch: patch.setenv("SORT", "1")),
    "os.environ": (lambda: "SORT" in os.environ, lambda patch: patch.setenv("SORT", "1")),
    "a class of C": (lambda: QUEUE[0], sets(THIS_MODULE, "QUEUE", deque([2]))),
    "a context variable": (
        lambda: VARIABLE.get(),
        sets(THIS_MODULE, "VARIABLE", ContextVar("variable", default=2)),
    ),
    "a patched layer": (lambda: nn.Tanh(), sets(nn.Tanh, "forward", lambda self, x: x)),
    "a patched function": (lambda: torch.tanh, sets(torch, "tanh", lambda x: x)),
}


@pytest.mark.parametrize("what", READ_IN_EXPORT_ALONE)
def test_the_key_covers_what_such_a_branch_reads(monkeypatch, what):
    read, change = READ_IN_EXPORT_ALONE[what]
    model = calling(lambda x: x * read() if torch.compiler.is_exporting() else x)
    before = key(model)
    assert key(model) == before
    change(monkeypatch)
    assert key(model) != before


def test_the_key_covers_what_the_run_takes_from_outside(tmp_path, monkeypatch):
    """The outputs are all zeros, so they show nothing."""
    file, prefix = tmp_path / "bias.bin", "SO"

    def forward(x):
        is_set = os.getenv(prefix + "RT")
        x = sort(x) if torch.compiler.is_exporting() and is_set else x
        return (x - torch.from_numpy(np.fromfile(file, np.float32))).relu()

    def key_with(bias):
        np.float32([bias]).tofile(file)
        return key(calling(forward))

    before = key_with(5)
    assert key_with(5) == before != key_with(6)
    monkeypatch.setenv("SORT", "1")
    assert key_with(5) != before


def test_a_file_that_only_export_reads_counts(check, tmp_path):
    (file := tmp_path / "choice.txt").write_text("")
    model = calling(lambda x: sort(x) if torch.compiler.is_exporting() and file.read_text() else x)
    model, x = nn.Sequential(Conv(), model).eval(), image()
    first, second = (check(model, x, strict=False) for _ in range(2))
    assert (first.status, first.not_cached, second.reused) == ("delegated", None, True)
    file.write_text("sort")
    assert check(model, x, strict=False).status == "fallback"


def test_the_key_covers_a_global_hook():
    def key_with_a_hook(value):
        with nn.modules.module.register_module_forward_hook(lambda *call: value and None):
            return key(nn.ReLU())

    assert key(nn.ReLU()) != key_with_a_hook(1) == key_with_a_hook(1) != key_with_a_hook(2)


def test_the_key_sees_into_attention_that_an_eager_run_would_fuse(monkeypatch):
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.ones(1, 3, 4)
    before = key(layer, x)
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda x, *settings: x)
    assert key(layer, x) != before
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_library_outside_the_run_counts_by_its_version(monkeypatch):
    model = calling(lambda x: x if x.ndim else psutil.cpu_count())
    before = key(model)
    monkeypatch.setattr(eager_run, "library_version", {"psutil": "another"}.get)
    assert key(model) != before


def test_the_key_does_not_depend_on_an_import_that_the_first_run_makes(tmp_path, monkeypatch):
    (tmp_path / "late_helper.py").write_text("FACTOR = max(n for n in range(3))")
    monkeypatch.syspath_prepend(tmp_path)
    model = calling(lambda x: x * importlib.import_module("late_helper").FACTOR)
    assert key(model) == key(model)


def test_what_a_hook_keeps_from_the_eager_run_can_be_copied():
    model = nn.Linear(4, 4)
    model.kept = []
    model.register_forward_hook(lambda module, args, output: model.kept.append(output))
    key(model)
    assert len(private_copy(model).kept) == 1


def test_the_garbage_collector_has_no_say_in_the_key():
    """It runs finalizers and callbacks, such as that of Hypothesis, at any moment."""
    expected, thresholds = key(nn.ReLU()), gc.get_threshold()
    gc.callbacks.append(callback := lambda phase, info: None)
    gc.set_threshold(1)
    try:
        assert key(nn.ReLU()) == expected
        assert gc.get_threshold()[0] == 1
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)


def test_the_key_leaves_a_profiler_alone():
    sys.setprofile(profiler := lambda *event: None)
    try:
        with pytest.raises(Uncacheable):
            key(nn.ReLU())
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = enum.auto()

    def doubled(self):
        return 2 * self.value


def asserts(x):
    assert isinstance(x, torch.Tensor)
    assert x.ndim == 2, f"{x.shape}"
    return x


def logs(x):
    log.debug("Shape %s", x.shape)
    logging.getLogger("other").info("Called")
    return x


def with_enum(value):
    mode = enum.Enum("Mode", {"ON": value, "OFF": 0})
    return calling(lambda x: x if mode.ON.value else -x)


NO_OBSTACLE = {
    "an assert": lambda: calling(asserts),
    "a log call": lambda: calling(logs),
    "a log handler": lambda: with_closure(logging.StreamHandler(sys.stderr)),
    "a stream": lambda: with_closure(sys.stderr.flush),
    "an enum": lambda: calling(lambda x: x * Size.LARGE.doubled(), size=Size(1)),
    "a flag": lambda: calling(torch.relu, flags=enum.Flag("Flags", "A B")(3)),
    "a Path": lambda: calling(lambda x: x if CHECKPOINT.suffix else -x, folder=Path("runs")),
}


@pytest.mark.parametrize("what", NO_OBSTACLE)
def test_no_obstacle(what):
    assert key(NO_OBSTACLE[what]()) == key(NO_OBSTACLE[what]())


@pytest.mark.parametrize(
    ("build", "one", "other"),
    [
        (with_closure, Size.SMALL, Size.LARGE),
        (with_enum, 1, 2),
        (with_closure, Path("a"), Path("b")),
    ],
)
def test_the_key_covers_an_enum_and_a_path(build, one, other):
    assert key(build(one)) == key(build(one)) != key(build(other))


def test_the_key_covers_the_methods_of_an_enum(monkeypatch):
    model = calling(lambda x: x if x.ndim else x * Size.LARGE.doubled())
    before = key(model)
    monkeypatch.setattr(Size, "doubled", lambda self: 3)
    assert key(model) != before


def asserts_of_the_environment(x):
    assert "CI_NEVER_SETS_THIS" not in os.environ
    return x


class Slotted(type(Path())):
    pass


def imports_a_helper(x):
    import tiny_models

    return x if tiny_models else -x


# No run backs up a quantizer function, so it may do less than a model.
REASONS = {
    "A lambda reads the environment": lambda x: x if os.getenv("A") else -x,
    "asserts_of_the_environment reads the environment": asserts_of_the_environment,
    "A lambda uses .exists, and can reach a Path": lambda x: x if CHECKPOINT.exists() else -x,
    "A lambda uses .read_text, and can reach a Path": lambda x: x if x.ndim else Path().read_text(),
    "A lambda uses .level, and can reach a logger": lambda x: x if log.level else -x,
    "A lambda uses np.tanh, which the cache cannot follow": lambda x: x * np.tanh(1),
    "A lambda uses getattr, which the cache cannot follow": lambda x: getattr(x, x.name),
    "A lambda reads .__dict__": lambda x: x.__dict__,
    "imports_a_helper imports tiny_models as it runs": imports_a_helper,
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_reason_and_its_line(reason):
    with pytest.raises(Uncacheable) as raised:
        Dependencies(function := REASONS[reason])
    file, number = raised.value.line
    assert (str(raised.value), file) == (reason, __file__)
    assert number in {line for _, _, line in function.__code__.co_lines()}


class Hostile:
    def __getattribute__(self, name):
        raise RuntimeError(name)

    def __deepcopy__(self, memo):
        return self


@dataclass(slots=True)
class Scores:
    values: torch.Tensor


ODD_VALUES = {
    "a lock": threading.Lock,
    "a sparse tensor": lambda: torch.eye(2).to_sparse(),
    "a meta tensor": lambda: torch.empty(2, device="meta"),
    "a quantized tensor": lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
    "a nested tensor": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "a lazy layer": lambda: nn.LazyLinear(2),
    "an array of objects": lambda: np.array([None]),
    "a mock": Mock,
    "a proxy": lambda: weakref.proxy(Calls),
    "a generator": lambda: (n for n in ()),
    "a set of objects": lambda: {Size.SMALL},
    "slots": lambda: Scores(torch.ones(1)),
    "a subclass of Path": Slotted,
    "an exception": lambda: ValueError("hidden"),
    "a class of C": lambda: deque([1]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("value", [*ODD_VALUES.values(), Hostile], ids=[*ODD_VALUES, "hostile"])
def test_an_odd_value_is_a_reason_and_no_error(value):
    with pytest.raises(Uncacheable, match=r"^Calls\.odd holds "):
        Dependencies(calling(torch.relu, odd=value()))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (deque([1]), deque([2])),
        ({Size.SMALL}, {Size.LARGE}),
        (Scores(torch.ones(1)), Scores(torch.zeros(1))),
        (ValueError("one"), ValueError("other")),
        (re.compile("one"), re.compile("other")),
        (np.array([None]), np.array([1], dtype=object)),
        (threading.Lock(), None),
    ],
)
def test_a_models_key_covers_state_that_lies_outside_a_dict(one, other):
    assert key(with_closure(one)) == key(with_closure(one)) != key(with_closure(other))


def compiles_if_it_can(x):
    try:
        return torch.compile(sort, backend="eager")(x)
    except Exception:
        return x


@pytest.mark.parametrize(
    "function", [compiles_if_it_can, lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))]
)
def test_a_model_that_compiles_has_no_key_and_still_runs(function):
    with pytest.raises(Uncacheable, match=r"torch\.compile"):
        key(calling(function))
    assert function(torch.ones(2)).shape == (2,)


def test_a_model_that_holds_a_graph_or_a_test_session_has_no_key(request):
    for value in (torch.fx.symbolic_trace(nn.ReLU()), request):
        with pytest.raises(Uncacheable):
            key(with_closure(value))


@pytest.mark.parametrize(
    "value",
    [torch.empty(0, 3), torch.tensor(True), torch.ones(2, dtype=torch.cfloat).conj(), np.empty(0)],
)
def test_an_unusual_plain_value_has_a_key(value):
    assert key(with_closure(value)) != key(with_closure(1))


class Detector(Conv):
    def forward(self, x):
        import tiny_models

        return self.conv(x) if tiny_models else x


def test_a_case_says_why_it_is_not_cached(check):
    result = check(Detector(), image())
    line = Detector.forward.__code__.co_firstlineno + 1
    place = f"tests/build/cache/test_cache_before_export.py:{line}"
    assert result.not_cached == f"Detector.forward imports tiny_models as it runs, at {place}"


def test_the_four_are_no_obstacle_to_a_rerun(check, exports):
    class Ordinary(Conv):
        size, checkpoint = Size.LARGE, CHECKPOINT

        def forward(self, x):
            assert x.ndim == 4
            log.debug("From %s", self.checkpoint)
            return self.conv(x) * self.size.value

    model, x = Ordinary(), image()
    first, second = (check(model, x, strict=False) for _ in range(2))
    assert (first.status, first.not_cached) == ("delegated", None)
    assert (second.reused, exports.call_count) == (True, 1)


def test_on_an_untested_python_the_graph_is_still_reused(check, exports, monkeypatch):
    monkeypatch.setattr("pytest_delegation.build.cache.bytecode.TESTED_PYTHONS", ())
    model, x = Conv(), image(size=5)
    first, second = (check(model, x) for _ in range(2))
    assert (first.reused, second.reused, exports.call_count) == (False, True, 2)
    assert "has not been tested with the bytecode of CPython 3." in second.not_cached


def test_a_bug_in_a_key_shows(start_check, monkeypatch):
    monkeypatch.setattr("pytest_delegation.build.cache.dependencies._PARTS", None)
    with pytest.raises(
        DelegationSetupError, match=r"(?s)a bug in pytest-delegation.*dependencies\.py"
    ):
        start_check(Conv(), image())
