"""The text of one failure: what, where, why, and what to do."""

import json
from collections.abc import Iterable, Iterator

from ..core.errors import DelegationError
from ..core.faults import Status
from ..core.result import Result
from ..core.wording import Paragraph, Snippet, Table, Verbatim, indented, verbatim, with_margin
from .baseline.compare import regression
from .paragraphs.accuracy import degradation, is_ruined
from .paragraphs.costs import exceeded_budgets, trade_offs
from .paragraphs.culprit import culprit_lead, whose_fault
from .paragraphs.diagnosis import (
    batch_cause,
    layout_cause,
    rescues,
    shrinking,
    tried_fixes,
    untried_advice,
)
from .paragraphs.numerics import another_model, in_firmware, miscompiled, mismatches
from .paragraphs.placement import device_faults, fallbacks
from .paragraphs.script import export_script


def require_passed(result: Result, *, strict: bool) -> None:
    """Raise the error that fails a test, unless the result passes."""
    __tracebackhide__ = True
    if not result.passed or (strict and result.unaccepted_warnings):
        raise DelegationError(describe_failure(result), result)


def describe_failure(result: Result) -> str:
    """For a result that has passed, it is the failure of a strict run."""
    return "\n".join([headline(result), *as_lines(paragraphs_of(result))])


def paragraphs_of(result: Result, *, with_warnings: bool = True) -> list[Paragraph]:
    """All that stands below the headline."""
    warnings = _warnings(result) if with_warnings else []
    if result.passed:
        return [each for each in (warnings, _how_to_accept(result)) if each]
    causes = [*_findings(result), shrinking(result), layout_cause(result), batch_cause(result)]
    fixes = [*rescues(result), *trade_offs(result), *tried_fixes(result), untried_advice(result)]
    return [each for each in (*causes, *fixes, export_script(result), warnings) if each]


def as_lines(paragraphs: Iterable[Paragraph]) -> list[str]:
    """An empty line stands before each paragraph."""
    parts = (part for paragraph in paragraphs for part in ("", *paragraph))
    return [with_margin(line, "  ") for part in parts for line in _lines_of(part)]


def _lines_of(part: str | Snippet | Table) -> list[str]:
    if isinstance(part, str):
        return [part]
    if isinstance(part, Table):
        return [with_margin(line, "  ") for line in part.lines()]
    marked = {"- ": part.replaces, "+ ": part.code} if part.replaces else {"": part.code}
    lines = (mark + line for mark, code in marked.items() for line in code.splitlines())
    return [Verbatim(f"{'    ' * part.depth}{line}".rstrip()) for line in lines]


def _how_to_accept(result: Result) -> Paragraph:
    codes = dict.fromkeys([*result.ignore_warnings, *result.warning_codes])
    return [
        "Under --delegation-strict, a warning fails its case. To accept the warnings, write this "
        "in the fully_delegated marker, or list the codes in the ini key "
        "delegation_ignore_warnings:",
        Snippet(f"ignore_warnings={json.dumps(list(codes))}"),
    ]


def headline(result: Result) -> str:
    layout = _in_layout(result)
    if result.passed:
        return f"{result.model} has warnings on {result.target}{layout}"
    if result.lacks_entry:
        return f"{result.model} has no entry in the baseline for {result.target}{layout}"
    if result.error and result.error.stage == "internal":
        return f"pytest-delegation crashed on {result.model} for {result.target}{layout}"
    if result.error:
        target = f" for {result.target}" if result.target else ""
        name = ".".join(filter(None, (result.model, result.error.method)))
        return f"{name} failed in stage {result.error.stage}{target}{layout}"
    deciding = (fault for fault in result.faults if fault.code.status == result.status)
    own = (fault.code.headline.format(subject=fault.subject) for fault in deciding)
    problem = next(filter(None, own), result.status.headline)
    if result.status == Status.FALLBACK and not result.target_has_delegates:
        problem = "is not fully optimized for"
    elif result.status == Status.DEGRADED and is_ruined(result):
        problem = "is ruined by quantization for"
    return f"{culprit_lead(result)}{result.model} {problem} {result.target}{layout}"


def _in_layout(result: Result) -> str:
    return f" (layout: {result.layout})" if result.layout else ""


def signature(result: Result) -> str:
    """`KeywordSpotter (1, 1, 49, 10)`: the class and the input shapes that were checked."""
    shapes = ", ".join(str(tensor.shape) for tensor in result.inputs)
    return f"{result.model or ''} {shapes}".strip()


def _findings(result: Result) -> Iterator[Paragraph]:
    if error := result.error:
        # A message indents the commands and the tool output that it quotes.
        yield [Verbatim(x) if x.startswith(" ") else x for x in error.message.splitlines()]
        if error.source:
            yield [f"at {error.source}", *indented([verbatim(error.source_line)])]
    yield whose_fault(result)
    yield from fallbacks(result)
    yield from device_faults(result)
    yield from mismatches(result)
    yield from miscompiled(result)
    yield from in_firmware(result)
    yield from another_model(result)
    yield from degradation(result)
    yield from exceeded_budgets(result)
    yield from regression(result)


def _warnings(result: Result) -> list[str]:
    return [line for each in worded_warnings(result) for line in f"Warning: {each}".splitlines()]


def worded_warnings(result: Result) -> list[str]:
    unaccepted = result.unaccepted_warnings
    return [
        f"{each}{'' if each in unaccepted else ' (accepted)'}" for each in result.coded_warnings
    ]
