"""Find the first layer that the user's board gets wrong, by running parts of the model there."""

from dataclasses import replace

from ..core.findings import Place
from ..execute.graphs.sources import place_of
from .failure import FailedCase
from .ops import aten_ops_of
from .search import Search, TrialBudget
from .shrink import case_for_parts, part_of

_MOST_TRIALS = 24


def first_wrong_layer(failed: FailedCase) -> Place | None:
    """Bisect over the model's ops. Each part begins at the input, and is lowered on its own."""
    run, device = failed.result.firmware, failed.model.device
    if run is None or device is None or not failed.exported:
        return None
    whole = failed.module()
    ops = tuple(aten_ops_of(whole.graph))
    # The samples after the first that differed would only cost runs.
    model = replace(failed.model, device=replace(device, most_calls=run.samples))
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
            return None
        if result is None or result.firmware is None:
            unusable.add(count)
        elif result.wrong_firmware:
            wrong = count
        else:
            right = count
    return place_of(ops[wrong - 1].result, failed.session.root) if ops else None
