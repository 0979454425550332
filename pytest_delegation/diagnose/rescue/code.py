"""Write a plan down as the code that a user pastes. The same text is run to try the plan."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ...backends.target import Target
from ...recipe import Recipe
from ...result import Fix, Result
from ..failure import FailedCase, outcome_of
from ..rewrites.registry import names_in
from ..wording import IN_THE_CHECK


@dataclass(frozen=True)
class Step:
    summary: str
    # Statements that change `quantizer`. They may use `samples`, and what `mends` defines.
    code: str
    imports: tuple[str, ...] = ()
    # Whether it gives tensors 16 bits.
    widens: bool = False


Plan = tuple[Step, ...]


def summary_of(plan: Plan) -> str:
    return "; ".join(step.summary for step in plan)


@dataclass(frozen=True)
class Code:
    # The argument for the check, or the line for the user's `lower`.
    setting: str
    goes: str
    definitions: tuple[str, ...]
    # The last definition's name. It takes a quantizer, or the compile spec if it makes its own.
    name: str
    takes_spec: bool
    takes_samples: bool

    def call(self, spec_or_quantizer: Any, samples: Any) -> Any:
        namespace: dict[str, Any] = {}
        exec("\n".join(self.definitions), namespace)
        return namespace[self.name](spec_or_quantizer, *[samples] * self.takes_samples)


def code_of(plan: Plan, recipe: Recipe, target: Target) -> Code:
    own = recipe.quantizer or recipe.lower
    made = None if own else target.traits.quantizer_code
    steps = [*([Step("", made[1], (made[0],))] if made else []), *plan]
    statements = [line for step in steps for line in step.code.splitlines()]
    # A later global config replaces an earlier one.
    setters = [n for n, line in enumerate(statements) if line.startswith("quantizer.set_global(")]
    kept = [line for n, line in enumerate(statements) if n not in setters[:-1]]
    body = "\n".join([*kept, "return quantizer"])
    takes_samples = "samples" in names_in(body)
    data = ", samples" if takes_samples else ""
    name = _free_name(own)
    lines = [f"    {line}" for line in body.splitlines()]
    function = "\n".join([f"def {name}({'spec' if made else 'quantizer'}{data}):", *lines])
    needed = dict.fromkeys([*_needs(body), *(each for step in steps for each in step.imports)])
    setting, goes = f"quantizer={name}", IN_THE_CHECK
    if recipe.lower:
        setting = f"quantizer = {name}(quantizer{data})"
        goes = "In your function, put this before prepare_pt2e"
    elif not made:
        spec, making = _call_of(recipe)
        given = ", samples" if takes_samples or recipe.wants_samples else ""
        setting = f"quantizer=lambda {spec}{given}: {name}({making}{data})"
    ordered = sorted(needed, key=_imports_first)
    return Code(setting, goes, (*ordered, function), name, bool(made), takes_samples)


def fix_of(plan: Plan, result: Result, failed: FailedCase, *, helps: bool) -> Fix:
    """`result` is what the whole check gave with the plan."""
    code = code_of(plan, failed.model.recipe, failed.case.target)
    return Fix(
        kind="setting",
        summary=summary_of(plan),
        code=_setting_of(code, failed),
        goes=code.goes,
        definitions=code.definitions,
        helps=helps,
        **outcome_of(result, failed.result),
    )


def _setting_of(code: Code, failed: FailedCase) -> str:
    """With several methods, the code is for one of them. The others keep their quantizers."""
    if failed.whole is None:
        return code.setting
    functions = {}
    for name, each in failed.whole.methods.items():
        if name == failed.model.method:
            functions[name] = code.setting.removeprefix("quantizer=")
        elif each.recipe.quantizer:
            spec, making = _call_of(each.recipe)
            functions[name] = f"lambda {spec}{', samples' * each.recipe.wants_samples}: {making}"
    return "quantizer={" + ", ".join(f"{name!r}: {text}" for name, text in functions.items()) + "}"


def _imports_first(source: str) -> tuple[bool, bool, str]:
    is_import = source.startswith(("import ", "from "))
    return not is_import, source.startswith("from "), source if is_import else ""


def _free_name(own: Callable[..., Any] | None) -> str:
    """The user may have pasted an earlier fix."""
    taken = {getattr(own, "__name__", ""), *getattr(own, "__globals__", ())}
    name = "mended"
    while name in taken:
        name += "_again"
    return name


def _call_of(recipe: Recipe) -> tuple[str, str]:
    """A name for the compile spec, and an expression in it that makes the user's quantizer."""
    own = recipe.quantizer
    if own is None:
        return "spec", "your_backend.quantizer()"
    name = getattr(own, "__name__", "") if inspect.isfunction(own) else ""
    if name == "<lambda>":
        with suppress(OSError, SyntaxError):
            nodes = ast.walk(ast.parse("".join(inspect.findsource(own)[0])))
            line = own.__code__.co_firstlineno
            found = [n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == line]
            if len(found) == 1 and len(found[0].args.args) == 1 + recipe.wants_samples:
                return found[0].args.args[0].arg, ast.unparse(found[0].body)
    data = ", samples=samples" if recipe.wants_samples else ""
    return "spec", f"{name if name.isidentifier() else 'your_quantizer_function'}(spec{data})"


def _needs(code: str) -> Iterator[str]:
    """The imports and definitions of `mends` that the code uses, each after those that it needs."""
    for name in dict.fromkeys(names_in(code)):
        if source := _mends().get(name):
            yield from _needs(source)
            yield source


@cache
def _mends() -> dict[str, str]:
    """The module is read and not imported, since a run from the cache never needs torchao."""
    text = Path(__file__).with_name("mends.py").read_text(encoding="utf-8")
    sources = {}
    for node in ast.parse(text).body:
        source = _without_types(ast.get_source_segment(text, node) or "")
        if isinstance(node, ast.Import | ast.ImportFrom):
            sources[node.names[0].name] = source
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            sources[node.name] = source
    return sources


def _without_types(source: str) -> str:
    """They would only lengthen what the user has to paste."""
    source = re.sub(r"  # type: .*| -> \w+(?=:$)", "", source, flags=re.M)
    return re.sub(r"(?<=\w): (Any|float|dict\[.*\])(?=[,)]| =)", "", source).strip()
