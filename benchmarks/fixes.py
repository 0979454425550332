"""How many of the swept ops fail, and for how many of those a rewrite passes.

python benchmarks/fixes.py [--target NAME] [--only TEXT] [--show]
"""

import argparse
from collections import Counter

import torch

from pytest_delegation import check
from pytest_delegation.report.failure import describe_failure
from swept_ops import Swept, swept_ops


def outcome_of(result):
    if result.status == "delegated":
        return "passes"
    passing = [fix.kind for fix in result.fixes if fix.status == "delegated" and fix.helps]
    return (
        {"rewrite": "rewritten", "setting": "other setting"}[passing[0]] if passing else "remains"
    )


def sweep(target, ops, show):
    counts = Counter()
    for text, shape in ops:
        torch.manual_seed(0)
        (result,) = check(Swept(text, shape), torch.randn(shape), target=target, layouts="given")
        counts[outcome := outcome_of(result)] += 1
        if outcome != "passes":
            print(f"{outcome:<15}{result.status:<10}{text} on {len(shape)} dims", flush=True)
            print(describe_failure(result) if show else "", end="\n" * show)
    failing = len(ops) - counts["passes"]
    print(
        f"{target}: {failing} of {len(ops)} ops fail. A rewrite passes for {counts['rewritten']}, "
        f"only another setting for {counts['other setting']}, and nothing for {counts['remains']}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", help="default: a U55 and a U85")
    parser.add_argument("--only", action="append", help="the ops whose text holds this")
    parser.add_argument("--show", action="store_true", help="print each failure with its fixes")
    options = parser.parse_args()
    ops = [op for op in swept_ops() if any(text in op[0] for text in options.only or [""])]
    for target in options.target or ["ethos-u55-128", "ethos-u85-256"]:
        sweep(target, ops, options.show)
