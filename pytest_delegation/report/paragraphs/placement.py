"""The paragraphs of a failure on ops that fall back, and on steps that would not work."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from ...core.faults import Status, nothing_runs
from ...core.findings import CpuOp, DeviceFault, op_family
from ...core.result import Result
from ...core.wording import counted, indented, verbatim

_MAX_GROUPS = 6
_MAX_PLACES = 3
_MAX_FLOW_PARTS = 9
_MAX_FAULTS = 4


def fallbacks(result: Result) -> Iterator[list[str]]:
    if result.status == Status.FALLBACK or result.unwanted_ops:
        yield [_flow(result), *_without_delegate(result)]
        yield list(_cpu_ops(result.unwanted_ops))
        yield _allowances(result)


def _flow(result: Result) -> str:
    parts = []
    rest = "CPU" if result.target_has_delegates else "fallback"
    for kind, nodes in groupby(n.kind for n in result.graph if n.kind not in ("input", "output")):
        count = len(list(nodes))
        if kind == "delegate":
            parts += [str(result.device)] * count
        else:
            parts.append(f"{rest if kind == 'cpu' else result.device} ({counted(count, 'op')})")
    if len(parts) > _MAX_FLOW_PARTS:
        taken = (
            f"{result.delegates} delegates"
            if result.target_has_delegates
            else f"{result.optimized_ops} optimized"
        )
        parts = [*parts[:4], f"... ({taken} and {len(result.cpu_ops)} {rest} ops in all)"]
    return " -> ".join(parts) or "CPU"


def _without_delegate(result: Result) -> list[str]:
    lacking = "delegate" if result.target_has_delegates else "optimized kernel"
    if not result.uses_the_device:
        return [f"The program has no {lacking}: {nothing_runs(result, result.device)}."]
    return [f"The method {name} has no {lacking}." for name in result.methods_without_delegate]


def _cpu_ops(ops: Sequence[CpuOp]) -> Iterator[str]:
    groups: dict[object, list[CpuOp]] = {}
    for op in ops:
        groups.setdefault((op.op, op.decomposed_from), []).append(op)
    for alike in list(groups.values())[:_MAX_GROUPS]:
        first = alike[0]
        name = first.op if len(alike) == 1 else f"{first.op} x{len(alike)}"
        places = list({_place(op): op for op in alike}.items())
        yield f"{name}  {places[0][0]}".rstrip()
        yield from indented([verbatim(places[0][1].source_line)])
        yield from indented(f"also {place}" for place, _ in places[1:_MAX_PLACES])
        if len(places) > _MAX_PLACES:
            yield f"    and in {len(places) - _MAX_PLACES} more places"
        if first.decomposed_from:
            yield f"    decomposed from {first.decomposed_from}"
        reasons = list(dict.fromkeys(op.reason for op in alike if op.reason))
        yield from indented(f"reason: {reason}" for reason in reasons[:2])
    rest = Counter(op.op for alike in list(groups.values())[_MAX_GROUPS:] for op in alike)
    if rest:
        yield "and " + ", ".join(f"{op} x{count}" for op, count in rest.items())


def _place(op: CpuOp) -> str:
    method = None if op.method == "forward" else f"method {op.method}"
    return ", ".join(part for part in (op.where, method) if part)


def _allowances(result: Result) -> list[str]:
    allowed = Counter(op.op for op in result.cpu_ops if op.allowed)
    listed = ", ".join(f"{op} x{count}" for op, count in allowed.items())
    return [f"Also on the CPU, and covered by allow: {listed}"] if allowed else []


def device_faults(result: Result) -> Iterator[list[str]]:
    faults = list(dict.fromkeys(result.faults_to_mend))
    allowed = result.allowed_families
    said: set[str] = set()
    for fault in faults[:_MAX_FAULTS]:
        problem, *notes = _sentences(fault.problem)
        if op_family(fault.op) in allowed:
            notes.append("allow accepts an op on the CPU, but not one that cannot work there.")
        unsaid = [note for note in notes if note not in said]
        said.update(notes)
        yield [_title(fault), *indented([verbatim(fault.source_line), problem, *unsaid])]
    if more := faults[_MAX_FAULTS:]:
        yield [f"And {counted(len(more), 'more step')}: {', '.join(sorted({f.op for f in more}))}"]


def _sentences(problem: str) -> list[str]:
    """A problem is worded like the reason of a CPU op, which it may also be."""
    return [f"{line[0].upper()}{line[1:].removesuffix('.')}." for line in problem.splitlines()]


def _title(fault: DeviceFault) -> str:
    return fault.title if fault.method == "forward" else f"{fault.title}, method {fault.method}"
