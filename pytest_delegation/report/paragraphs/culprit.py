"""Whose fault a `mismatch` is: the lead of its headline, and the paragraph that explains it."""

from ...core.findings import Culprit
from ...core.result import Result

_LEADS: dict[Culprit, str] = {
    "model": "The model's fault",
    "executorch": "ExecuTorch's fault",
    "vela": "Vela's fault",
    "file": "The file's fault",
    "firmware": "Most likely the firmware's fault",
    "lowering": "The fault of ExecuTorch or of your own lowering",
    "settings": "The fault of the export's settings",
    "tolerance": "The tolerance is too tight",
}
# The paragraphs on the other culprits' faults name the cause themselves.
_EXPLANATIONS: dict[Culprit, str] = {
    "executorch": "The model is valid PyTorch. The program that ExecuTorch made of it is wrong.",
    "vela": "The model is valid PyTorch. Arm's compiler Vela has compiled it wrongly.",
    "lowering": "The model is valid PyTorch, and it was lowered wrongly. Your own function, passes "
    "or backend took part in that. If the check fails without them too, ExecuTorch is at fault.",
    "tolerance": "Rounding alone can explain this difference, and the case passes without your "
    "tolerance. Raise the tolerance, or drop it.",
}


def culprit_lead(result: Result) -> str:
    return f"{_LEADS[result.culprit]}: " if result.culprit else ""


def whose_fault(result: Result) -> list[str]:
    return [_EXPLANATIONS[result.culprit]] if result.culprit in _EXPLANATIONS else []


def worked_around(result: Result) -> str | None:
    """The fault of a tool, which a rewrite of the model avoids and does not mend."""
    return _LEADS[result.culprit] if result.culprit in ("executorch", "vela") else None
