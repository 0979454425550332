"""The table of warnings. Users accept a warning by its code, so a code keeps its name."""

from enum import StrEnum
from typing import NamedTuple


class CaseWarning(NamedTuple):
    """Something that weakens a pass. It fails a case only under `--delegation-strict`."""

    code: str
    text: str

    def __str__(self) -> str:
        return f"{self.text} [{self.code}]"


class WarningCode(StrEnum):
    """docs/reference/verdicts.md says what each code means."""

    # Of the test and the recipe.
    PARTLY_CHECKED = "partly-checked"
    NEEDS_GRADIENTS = "needs-gradients"
    UNBOUNDED_DIM = "unbounded-dim"
    MADE_STATIC = "made-static"
    UNUSED_QUANTIZER_SETTING = "unused-quantizer-setting"
    # Of the data and the accuracy.
    CONSTANT_CALIBRATION = "constant-calibration"
    EXAMPLE_OUT_OF_RANGE = "example-out-of-range"
    POOR_SQNR = "poor-sqnr"
    OUTPUT_NOT_JUDGED = "output-not-judged"
    # Of the comparison of numbers.
    CONSTANT_OUTPUT = "constant-output"
    CAPPED_LIMIT = "capped-limit"
    NUMBERS_NOT_COMPARED = "numbers-not-compared"
    KERNELS_SKIPPED = "kernels-skipped"
    SIMULATOR_DISAGREES = "simulator-disagrees"
    # Of the board and its firmware.
    SYSTEM_CONFIG_NAME = "system-config-name"
    LARGE_SCRATCH = "large-scratch"
    ZERO_BUFFER = "zero-buffer"
    NO_TEST_VECTORS = "no-test-vectors"
    # Of the run.
    BASELINE_NOT_COMPARED = "baseline-not-compared"
    SEARCH_STOPPED = "search-stopped"
    AFTER_TIMEOUT = "after-timeout"

    def saying(self, text: str) -> CaseWarning:
        return CaseWarning(self.value, text)
