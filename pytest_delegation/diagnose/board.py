"""Find the first layer that the user's board gets wrong, by running parts of the model there."""

from collections.abc import Generator, Sequence
from dataclasses import replace

from ..core.errors import DelegationSetupError, ToolError
from ..core.findings import FirmwareRun
from ..execute.firmware.base import Inference
from ..execute.firmware.device import Device
from ..execute.graphs.sources import place_of
from ..execute.program import Program
from .failure import FailedCase
from .ops import aten_ops_of
from .search import Search, TrialBudget
from .shrink import case_for_parts, part_of

_MOST_TRIALS = 24


class _DeviceForParts(Device):
    """A function that gives only the whole model's outputs ends the search, and says why."""

    def infer(
        self, program: Program, calls: Sequence[Sequence[bytes]]
    ) -> Generator[Inference, None, None]:
        try:
            yield from super().infer(program, calls)
        except DelegationSetupError as error:
            raise ToolError(str(error), inconclusive=True) from error


def with_first_wrong_layer(run: FirmwareRun, failed: FailedCase) -> FirmwareRun:
    """Bisect over the model's ops. Each part begins at the input, and is lowered on its own."""
    device = failed.model.device
    if device is None or not failed.exported:
        return run
    whole = failed.module()
    ops = tuple(aten_ops_of(whole.graph))
    # The samples after the first that differed would only cost runs.
    model = replace(failed.model, device=_DeviceForParts(device.function, run.samples))
    model, case = model.in_layout(failed.case.layout), case_for_parts(failed.case)
    case = replace(case, options=replace(case.options, numerics="off"))
    search = Search(
        failed.result, failed.trial, TrialBudget(_MOST_TRIALS, case.options.fix_seconds)
    )
    # The board is right up to `right` ops, and wrong from `wrong` on.
    right, wrong = 0, len(ops)
    # A part that ends between two ops which belong together may not run on the device.
    unusable: set[int] = set()
    while untried := [count for count in range(right + 1, wrong) if count not in unusable]:
        count = untried[len(untried) // 2]
        part = part_of(model, whole, ops[:count])
        result = search.trial(part, case, f"the first {count} ops on the board")
        if search.cut_short:
            break
        if result is None or result.firmware is None:
            unusable.add(count)
        elif result.wrong_firmware:
            wrong = count
        else:
            right = count
    suspects = tuple(place_of(op.result, failed.session.root) for op in ops[right:wrong])
    if len(suspects) > 1:
        return replace(run, suspects=suspects, search_problem=_why_unfinished(search))
    return replace(run, first_wrong=next(iter(suspects), None))


def _why_unfinished(search: Search) -> str:
    if search.inconclusive:
        return f"On a part of the model, there was no verdict: {search.inconclusive.message}"
    if not search.has_time():
        return "Its time was up. A larger fix_seconds gives it more."
    return "The parts that end between these ops fail on the host, so the board did not get them."
