"""Write a plan down as the code that a user pastes. The same text is run to try the plan."""

import ast
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...backends.target import Target, Workspace
from ...build.quantize import quantizer_of
from ...build.user_function import Watched, call_lower
from ...core.result import Proposal, Result, Strategy
from ...core.wording import of_method
from ...model.model import Method, Recipe
from ...upstream.blame import call_out
from ...upstream.export_script import copy_of_quantizer, quantizer_changed
from ..code import ScriptStep, imports_first, names_in, run_code, standalone_code
from ..failure import FailedCase
from ..search import IN_THE_CHECK, Candidate


@dataclass(frozen=True)
class QuantizerStep:
    summary: str
    # Statements that change `quantizer`. They may use `samples` and `quantizer_passes`.
    code: str
    imports: tuple[str, ...] = ()
    # Whether the step gives tensors 16 bits.
    widens: bool = False


Plan = tuple[QuantizerStep, ...]


def summary_of(plan: Plan) -> str:
    return "; ".join(step.summary for step in plan)


@dataclass(frozen=True)
class PlanCode:
    # The argument for the check, or the line for the user's `lower`.
    setting: str
    goes: str
    definitions: tuple[str, ...]
    # The last definition's name. It takes a quantizer, or the compile spec if it makes its own.
    name: str
    takes_spec: bool
    takes_samples: bool

    def call(self, spec_or_quantizer: Any, samples: Any) -> Any:
        return run_code(self.definitions)[self.name](
            spec_or_quantizer, *[samples] * self.takes_samples
        )


def code_of(plan: Plan, method: Method, recipe: Recipe, target: Target) -> PlanCode:
    own = method.quantizer or recipe.lower
    made = None if own else target.traits.quantizer_code
    steps = [*([QuantizerStep("", made[1], (made[0],))] if made else []), *plan]
    body = "\n".join([*_statements(steps), "return quantizer"])
    takes_samples = "samples" in names_in(body)
    data = ", samples" if takes_samples else ""
    name = _free_name(own)
    lines = [f"    {line}" for line in body.splitlines()]
    function = "\n".join([f"def {name}({'spec' if made else 'quantizer'}{data}):", *lines])
    needed = dict.fromkeys([*_passes_for(body), *(each for step in steps for each in step.imports)])
    setting, goes = f"quantizer={name}", IN_THE_CHECK
    if recipe.lower:
        setting = f"quantizer = {name}(quantizer{data})"
        goes = f"In your function, put this before {of_method('prepare_pt2e', method.label)}"
    elif not made:
        spec, making = _call_of(method)
        given = ", samples" if takes_samples or method.quantizer_takes_samples else ""
        setting = f"quantizer=lambda {spec}{given}: {name}({making}{data})"
    ordered = sorted(needed, key=imports_first)
    return PlanCode(setting, goes, (*ordered, function), name, bool(made), takes_samples)


class Plans:
    """Makes candidates and quantizers of plans, for the method that is looked into."""

    def __init__(self, failed: FailedCase) -> None:
        self._failed, self._target = failed, failed.case.target
        model, name = failed.case.laid_out(failed.model), failed.method.name
        # How the user's `lower` quantized the method. Only a call shows its quantizer and data.
        self.watched: Watched | None = None
        if model.recipe.lower:
            call = call_lower(
                model, failed.case, Workspace(failed.session.child, failed.session.root)
            )
            model, self.watched = call.model, call.methods[name].quantization
        self.method = model.methods[name]
        self.model = model.with_only(self.method)

    def quantizer(self, plan: Plan, spec: Any, samples: Iterable[tuple[Any, ...]]) -> Any:
        """A later step of mending may have other samples than this method has."""
        code = self._code_of(plan)
        if code.takes_spec:
            return call_out(code.call, spec, samples)
        own = (
            self.watched.quantizer
            if self.watched
            else quantizer_of(self.method, self._target, spec, samples)
        )
        # The user's function may return the same quantizer each time.
        return call_out(code.call, copy_of_quantizer(own), samples)

    def candidate(
        self, plan: Plan, strategy: Strategy, helps: Callable[[Result], bool]
    ) -> Candidate:
        failed, code = self._failed, self._code_of(plan)
        proposal = Proposal(
            strategy=strategy,
            summary=summary_of(plan),
            code=_setting_of(code, failed),
            goes=code.goes,
            definitions=code.definitions,
        )
        if (lower := failed.model.recipe.lower) is None:
            # A partial, since no key of the cache may take it for the user's own function.
            method = replace(failed.method, quantizer=partial(self.quantizer, plan))
            model = failed.model.with_method(method)
            return Candidate(proposal, model, failed.case, helps, (_as_script_step(plan),))

        def lower_mended(*args: Any, **kwargs: Any) -> Any:
            samples, position = (
                self.method.calibration_arguments(),
                self.watched.position if self.watched else 0,
            )
            with quantizer_changed(lambda own: call_out(code.call, own, samples), position):
                return call_out(lower, *args, **kwargs)

        return Candidate(proposal, failed.model.with_recipe(lower=lower_mended), failed.case, helps)

    def _code_of(self, plan: Plan) -> PlanCode:
        return code_of(plan, self._failed.method, self._failed.model.recipe, self._target)


def _passes_for(code: str) -> tuple[str, ...]:
    return standalone_code(Path(__file__).with_name("quantizer_passes.py"), code)


def _as_script_step(plan: Plan) -> ScriptStep:
    code = "\n".join(_statements(plan))
    needed = (*_passes_for(code), *(each for step in plan for each in step.imports))
    return ScriptStep(changes="quantizer", summary=summary_of(plan), code=code, definitions=needed)


def _statements(steps: Sequence[QuantizerStep]) -> list[str]:
    statements = [line for step in steps for line in step.code.splitlines()]
    # A later global config replaces an earlier one.
    setters = [n for n, line in enumerate(statements) if line.startswith("quantizer.set_global(")]
    return [line for n, line in enumerate(statements) if n not in setters[:-1]]


def _setting_of(code: PlanCode, failed: FailedCase) -> str:
    """With several methods, the code is for one of them. The others keep their quantizers."""
    if not failed.model.has_named_methods or failed.model.recipe.lower:
        return code.setting
    functions = {}
    for name, method in failed.model.methods.items():
        if method is failed.method:
            functions[name] = code.setting.removeprefix("quantizer=")
        elif method.quantizer:
            spec, making = _call_of(method)
            functions[name] = (
                f"lambda {spec}{', samples' * method.quantizer_takes_samples}: {making}"
            )
    return "quantizer={" + ", ".join(f"{name!r}: {text}" for name, text in functions.items()) + "}"


def _free_name(own: Callable[..., Any] | None) -> str:
    """The user may have pasted an earlier fix."""
    taken = {getattr(own, "__name__", ""), *getattr(own, "__globals__", ())}
    name = "mended"
    while name in taken:
        name += "_again"
    return name


def _call_of(method: Method) -> tuple[str, str]:
    """A name for the compile spec, and an expression in it that makes the user's quantizer."""
    own = method.quantizer
    if own is None:
        return "spec", "your_backend.quantizer()"
    name = getattr(own, "__name__", "") if inspect.isfunction(own) else ""
    if name == "<lambda>":
        with suppress(OSError, SyntaxError):
            nodes = ast.walk(ast.parse("".join(inspect.findsource(own)[0])))
            line = own.__code__.co_firstlineno
            found = [n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == line]
            if len(found) == 1 and len(found[0].args.args) == 1 + method.quantizer_takes_samples:
                return found[0].args.args[0].arg, ast.unparse(found[0].body)
    data = ", samples=samples" if method.quantizer_takes_samples else ""
    return "spec", f"{name if name.isidentifier() else 'your_quantizer_function'}(spec{data})"
