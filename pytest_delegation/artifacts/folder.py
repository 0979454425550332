"""Name and fill the folder of one case."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from ..case import Case
from ..errors import DelegationSetupError
from ..model import ModelUnderTest
from ..report.failure import describe_failure
from ..result import Result
from .repro import write_repro

_MAX_NAME_BYTES = 150
# Every file that a check can leave in its folder. Any other there is the user's.
_OUR_FILES = re.compile(
    r"model\.pte|graph_(exported|quantized|lowered|serialized)\.txt|failure\.txt"
    r"|(delegate_\d+|last_given_to_vela)\.tosa|vela\.(log|ini)|fvp\.log|expected_layer\.npy"
    r"|wrong_call\.(json|npz)|npu\.zip|commands\.txt"
    r"|repro\.py|program\.pt2|inputs\.pt|(partitioner_\d+|quantizer)\.pickle"
)


def folder_name(nodeid: str, index: int) -> str:
    """A single, harmless path component. The hash keeps apart ids that read the same here."""
    readable = re.sub(r"[^\w-]+", "_", nodeid).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    unique = hashlib.sha256(nodeid.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{readable.strip('_-')}-{unique}-{index}"


def write_artifacts(
    folder: Path, files: Mapping[str, bytes], model: ModelUnderTest, case: Case, result: Result
) -> None:
    try:
        _write_files(folder, files, model, case, result)
    except OSError as error:
        found = "The check passed." if result.passed else describe_failure(result)
        raise DelegationSetupError(
            f"The artifacts could not be written to {folder}: {error.strerror}.\n\n{found}"
        ) from None


def _write_files(
    folder: Path, files: Mapping[str, bytes], model: ModelUnderTest, case: Case, result: Result
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.iterdir():
        if _OUR_FILES.fullmatch(earlier.name):
            earlier.unlink()
    for name, content in files.items():
        # Only a repro needs a saved program, and it picks one.
        if not name.endswith(".pt2"):
            (folder / name).write_bytes(content)
    if not result.passed:
        (folder / "failure.txt").write_bytes(describe_failure(result).encode(errors="replace"))
        write_repro(folder, files, model.for_case(case), case.target, result)
