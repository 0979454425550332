"""Which checks have no part in a verdict, and why. A pass says nothing about them."""

import math

from ..backends.target import Traits
from ..core.findings import Facts
from ..core.options import DEFAULT_MIN_SQNR, Options


def limits_in_force(facts: Facts, options: Options) -> dict[str, float]:
    """The limits on accuracy that the findings have been held against."""
    limits = {"min_sqnr": DEFAULT_MIN_SQNR, **options.accuracy_limits}
    # Only a limit above the default holds for an output that proves little.
    has_an_output = any(each.judged_output for each in facts.accuracies)
    if limits["min_sqnr"] == -math.inf or (
        limits["min_sqnr"] <= DEFAULT_MIN_SQNR and not has_an_output
    ):
        del limits["min_sqnr"]
    return limits if facts.accuracy else {}


def why_not_checked(facts: Facts, options: Options, traits: Traits) -> dict[str, str]:
    """By the names in `CHECKS`."""
    reasons = {
        "placement": None if facts.delegates is not None else _why_left_out(facts, options),
        "numerics": _why_no_numerics(facts, options),
        "program_run": _why_no_run(facts, options, traits),
        "accuracy": _why_no_accuracy(facts, options),
    }
    return {check: reason for check, reason in reasons.items() if reason}


def _why_left_out(facts: Facts, options: Options) -> str | None:
    """The reasons that hold for any check."""
    if options.numerics == "off" and not facts.error:
        return "numerics is off"
    has_no_numbers = facts.error or facts.device_faults or facts.loses_state
    return "the case failed before that" if has_no_numbers or not facts.uses_the_device else None


def _why_no_numerics(facts: Facts, options: Options) -> str | None:
    if facts.numerics or facts.against_model:
        return None
    return _why_left_out(facts, options) or "the program came without its model"


def _why_no_run(facts: Facts, options: Options, traits: Traits) -> str | None:
    run = facts.program_run
    if facts.firmware or facts.ran_in_full or (run and run.matches is False):
        return None
    if facts.numerics and traits.host_runs_the_file:
        return None
    if run and run.skipped_kernels:
        return "the host lacks a kernel"
    return _why_left_out(facts, options) or "the host ran only the lowered graph"


def _why_no_accuracy(facts: Facts, options: Options) -> str | None:
    if limits_in_force(facts, options):
        return None
    if options.min_sqnr == -math.inf:
        return "min_sqnr is off"
    if facts.accuracy:
        return "no output could be judged"
    return _why_no_numerics(facts, options) or "the model is not quantized"
