"""The paragraphs of a failure that say what was tried, and what came of it."""

from collections.abc import Iterator, Sequence

from ..records.faults import faults_to_mend, target_has_delegates, unwanted_ops, wrong_layer
from ..records.result import Fix, Result
from .wording import at_most, indented

_MOST_REMAINING = 5


def what_remains(result: Result) -> tuple[str, ...]:
    """A line for each fault of a mended model."""
    layer = wrong_layer(result)
    lines = [f"on the CPU: {op.title}" for op in unwanted_ops(result)]
    if error := result.error:
        lines.append(f"an error in stage {error.stage}: {error.message.splitlines()[0]}")
    lines += [f"would not work: {fault.title}" for fault in faults_to_mend(result)]
    if layer or (result.status == "mismatch" and not result.device_faults):
        lines.append(f"wrong numbers, first at {layer.title}" if layer else "wrong numbers")
    if result.status == "fallback" and not lines:
        lines.append(nothing_runs(result))
    lines += [f"too much lost to quantization: {each.name}" for each in result.shortfalls]
    lines += [f"over {each.name} by {each.excess:,}" for each in result.budgets if each.excess]
    return tuple(dict.fromkeys(lines))


def nothing_runs(result: Result) -> str:
    return f"nothing runs on {'the ' * target_has_delegates(result)}{result.device}"


def tried_fixes(result: Result) -> Iterator[list[str]]:
    helpful = [fix for fix in result.fixes if fix.helps]
    if rewrites := [fix for fix in helpful if fix.kind == "rewrite"]:
        yield _tried(rewrites, result)
    yield from (_tried([fix], result) for fix in helpful if fix.kind == "setting")
    if any(fix.status == "delegated" for fix in helpful):
        return
    # Once the layout is known to be the cause, what else was tried only distracts.
    in_vain = [] if result.layout_is_cause else [fix for fix in result.fixes if not fix.helps]
    if names := dict.fromkeys(f.code if f.kind == "setting" else f.summary for f in in_vain):
        yield [f"Tried, and no help: {'; '.join(names)}."]
    if result.fixes_cut_short:
        yield [
            f"Trying stopped at its limit.{' Make these changes, and run again.' * bool(helpful)}"
        ]


def code_lines(result: Result) -> set[str]:
    """Without their margin. They must stay whole, so that they can be pasted."""
    lines = (line for fix in result.fixes for line in (*_change(fix), *_definitions([fix])))
    return {line.strip() for line in lines}


def _tried(fixes: Sequence[Fix], result: Result) -> list[str]:
    first = fixes[0]
    together = " together" * (len(fixes) > 1)
    layout = f" in the layout {first.layout}" * (first.layout != result.layout)
    verdict = "it passes" if first.status == "delegated" else "it mends a part"
    lines = [f"Tried{together}{layout}, and {verdict}:"]
    for fix in fixes:
        place = ", ".join(filter(None, (fix.module and f"in {fix.module}", fix.source)))
        lines += _inset([f"{fix.summary}  {place}".rstrip(), *_change(fix)])
    if definitions := _definitions(fixes):
        lines += _inset(["", "It needs this below your imports:", *_inset(definitions), ""])
    return [*lines, *indented([_figures(first), *_remaining(first)])]


def _inset(lines: Sequence[str]) -> list[str]:
    return [f"    {line}".rstrip() for line in lines]


def _change(fix: Fix) -> list[str]:
    if fix.replaces is None:
        return _inset(fix.code.splitlines())
    marked = {"-": fix.replaces, "+": fix.code}
    return [f"{mark} {line}" for mark, text in marked.items() for line in text.splitlines()]


def _definitions(fixes: Sequence[Fix]) -> list[str]:
    blocks = list(dict.fromkeys(each for fix in fixes for each in fix.definitions))
    imports = [each for each in blocks if each.startswith(("import ", "from "))]
    rest = [each for each in blocks if each not in imports]
    return "\n\n".join(filter(None, ["\n".join(imports), *rest])).splitlines()


def _figures(fix: Fix) -> str:
    costs = [
        fix.cycles and f"{fix.cycles:,} cycles",
        fix.ram_bytes and f"{fix.ram_bytes:,} bytes of RAM",
    ]
    sentences = ["The float model's outputs are unchanged."] * (fix.kind == "rewrite")
    if known := ", ".join(cost for cost in costs if cost):
        sentences.append(f"{known}.")
    return " ".join(sentences)


def _remaining(fix: Fix) -> list[str]:
    lines = at_most(fix.remaining, _MOST_REMAINING)
    return ["What remains:", *indented(lines)] if fix.remaining else []
