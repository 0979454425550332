"""The table of options.

The marker's keys, the ini keys, pytest's flags, the command's options, the arguments of `check` and
their help all come from the fields of `Options`. The budgets come from the table of figures.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from pathlib import Path
from typing import Any, Literal, Self, get_args

from .errors import DelegationSetupError, require_bool, require_known
from .figures import BUDGET_FIGURES, FIGURES, Unit
from .findings import op_family
from .warning_codes import WarningCode

LAYOUT_NAMES = (
    *("given", "contiguous", "permute", "repacked", "channels_last", "transpose"),
    *("batch_slice", "crop_slice", "step_slice"),
)
NUMERICS_NAMES = ("host", "qemu", "fvp", "off")
# The values of `numerics` that run the program in firmware, with what a message calls each.
SIMULATORS = {"qemu": "QEMU board", "fvp": "FVP"}
ACCURACY_LIMITS = ("min_sqnr", "min_agreement", "max_metric_drop", "min_metric")
# Each format has a module in report/, with a `render(run)`.
REPORT_FORMATS = ("json", "markdown", "html")
# What --minimize takes, with the key of each figure.
MINIMIZED = {"ram": "ram_bytes", "cycles": "cycles"}
# In dB. Below the first a model is ruined, and below the second a pass proves little.
DEFAULT_MIN_SQNR = 3.0
POOR_SQNR = 10.0
# What a sound 8-bit model has at the least.
SOUND_SQNR = 20.0
# What a message about a time-out tells the user to raise.
TIMEOUT_SETTING = "the ini key delegation_timeout (without pytest, the option timeout)"


# Each check takes the name to complain under and a value, and returns the value to use.


def _listed(name: str, value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not values:
        raise DelegationSetupError(f"{name} is empty, so nothing would be checked.")
    return tuple(each for n, each in enumerate(values) if each not in values[:n])


def _layouts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(require_known("layout", each, LAYOUT_NAMES) for each in _listed(name, value))


def _warning_codes(name: str, value: Any) -> tuple[str, ...]:
    """An empty list is allowed, so that a test can accept less than the ini file does."""
    codes = () if value in (None, [], ()) else _listed(name, value)
    known = [each.value for each in WarningCode]
    return tuple(require_known("warning code", each, known) for each in codes)


def _op_counts(name: str, value: object) -> dict[str, int]:
    example = 'as in allow={"aten.argmax": 1}'
    if not isinstance(value, Mapping | None):
        raise DelegationSetupError(f"{name} maps each op to the most of it, {example}: {value!r}.")
    limits: Counter[str] = Counter()
    for op, count in (value or {}).items():
        if not isinstance(op, str) or not re.fullmatch(r"\w+(\.|::)\w+(\.\w+)?", op):
            raise DelegationSetupError(
                f"{name} needs op names with a namespace, {example}: {op!r}."
            )
        if type(count) is not int or count < 0:
            raise DelegationSetupError(f"{name} needs a count for {op}, {example}: {count!r}.")
        limits[op_family(op)] += count
    return dict(limits)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _amount(name: str, value: Any) -> Any:
    if value is not None and not (_is_number(value) and 0 <= value < math.inf):
        raise DelegationSetupError(f"{name} must be a number, 0 or more, not {value!r}.")
    return value


def _whole_amount(name: str, value: Any) -> int | None:
    return None if _amount(name, value) is None else int(value)


def _share(name: str, value: Any) -> Any:
    if _amount(name, value) is not None and value > 1:
        raise DelegationSetupError(f"{name} is a share from 0 to 1, as in 0.95: {value!r}.")
    return value


def _score(name: str, value: Any) -> Any:
    if value is not None and not (_is_number(value) and math.isfinite(value)):
        raise DelegationSetupError(f"{name} must be a number, not {value!r}.")
    return value


def _decibels(name: str, value: Any) -> Any:
    if value == "off":
        return -math.inf
    if value is not None and not (_is_number(value) and math.isfinite(value)):
        raise DelegationSetupError(f'{name} must be a number of dB, or "off", not {value!r}.')
    return value


def _seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise DelegationSetupError(f"{name} must be above 0 seconds, not {value!r}.")
    return float(value)


def _path(name: str, value: object) -> Path | None:
    if not isinstance(value, str | os.PathLike | None):
        raise DelegationSetupError(f"{name} must be a path, not {value!r}.")
    if value == "":
        raise DelegationSetupError(f"{name} needs a path.")
    return None if value is None else Path(value)


def _runners(name: str, lines: list[str]) -> dict[str, Path]:
    runners = {}
    for line in lines:
        target, _, path = (part.strip() for part in line.partition("="))
        if not path:
            raise DelegationSetupError(f"{name} needs lines of target=path: {line!r}.")
        runners[target] = Path(path)
    return runners


def _numerics(name: str, value: object) -> str:
    return require_known("numerics", value, NUMERICS_NAMES)


def _figure(name: str, value: object) -> str:
    return require_known(f"value of {name}", value, list(MINIMIZED))


# The next functions read a value that was typed on a command line or in an ini file.


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _number(text: str) -> float | str:
    """Text that is no number stays text, for the option's check to take or refuse."""
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return text


def _on_or_off(text: str) -> bool:
    return require_known("value", text, ("on", "off")) == "on"


def _counted_ops(text: str) -> dict[str, int]:
    pairs = (word.partition("=") for word in _words(text))
    try:
        return {op: int(count) for op, _, count in pairs}
    except ValueError:
        raise DelegationSetupError(
            f"give each op with the most of it, as in aten.argmax=1, not {text!r}"
        ) from None


@dataclass(frozen=True)
class Kind:
    """A kind of value: how it is checked, and how it is typed as text."""

    check: Callable[[str, Any], Any]
    metavar: str
    from_text: Callable[[str], Any] = str
    # A "list" may be given several times. A "switch" is a flag without a value.
    form: Literal["word", "number", "number or word", "list", "lines", "switch"] = "word"


TARGETS = Kind(_listed, "A,B", _words, "list")
LAYOUTS = Kind(_layouts, "A,B", _words, "list")
WARNING_CODES = Kind(_warning_codes, "A,B", _words, "list")
OP_COUNTS = Kind(_op_counts, "OP=N,...", _counted_ops, "list")
NUMERICS = Kind(_numerics, "{" + ",".join(NUMERICS_NAMES) + "}")
FIGURE = Kind(_figure, "{ram,cycles}")
AMOUNT = Kind(_amount, "N", _number, "number")
WHOLE_AMOUNT = Kind(_whole_amount, "N", _number, "number")
SHARE = Kind(_share, "SHARE", _number, "number")
SCORE = Kind(_score, "N", _number, "number")
DECIBELS = Kind(_decibels, "DB", _number, "number or word")
SECONDS = Kind(_seconds, "SECONDS", _number, "number")
PATH = Kind(_path, "PATH")
FOLDER = Kind(_path, "DIR")
RUNNERS = Kind(_runners, "TARGET=PATH", form="lines")
ON_OFF = Kind(require_bool, "{on,off}", _on_or_off)
SWITCH = Kind(require_bool, "", form="switch")


class Where(Flag):
    """Where an option can be given."""

    MARKER = auto()  # @pytest.mark.fully_delegated(name=...)
    INI = auto()  # delegation_name = ...
    FLAG = auto()  # pytest --delegation-name
    COMMAND = auto()  # pytest-delegation check --name
    FUNCTION = auto()  # pytest_delegation.check(name=...)
    MEND = auto()  # pytest-delegation mend --name, which also takes those of check


MARKER, INI, FLAG, COMMAND, FUNCTION, MEND = Where
_ANY_CHECK = MARKER | COMMAND | FUNCTION


@dataclass(frozen=True)
class Option:
    kind: Kind
    where: Where
    help: str
    # What users write for it, if that is not the name of its field.
    written_as: str | None = None


def _option(default: Any, kind: Kind, where: Where, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(kind, where, help, **more)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The value of every option. Each field has its default, kind, places and help."""

    # These choose the cases.
    target: tuple[Any, ...] = _option(
        (), TARGETS, _ANY_CHECK | INI, "chips to check for, or patterns"
    )
    layouts: tuple[str, ...] = _option(
        (), LAYOUTS, _ANY_CHECK | INI, "strides of the input (default: all that suit the target)"
    )
    only_layouts: tuple[str, ...] = _option(
        (), LAYOUTS, FLAG, "run only these of each test's layouts", written_as="layouts"
    )
    enabled: bool = _option(True, SWITCH, MARKER, "False exempts a test from an outer marker")

    # These say what passes.
    allow: Mapping[str, int] | None = _option(
        None, OP_COUNTS, _ANY_CHECK, "CPU ops that you accept, with the most of each: aten.argmax=1"
    )
    numerics: str = _option(
        "host", NUMERICS, _ANY_CHECK | INI | FLAG, "where to compare the numbers (default: host)"
    )
    tolerance: float | None = _option(
        None,
        AMOUNT,
        _ANY_CHECK | INI,
        "largest difference, in quantization steps (default: measured)",
    )
    # "off" is minus infinity.
    min_sqnr: float | None = _option(
        None, DECIBELS, _ANY_CHECK | INI, "least SQNR, quantized against float, or off (default: 3)"
    )
    min_agreement: float | None = _option(
        None, SHARE, _ANY_CHECK, "least share of samples that keep the float model's top class"
    )
    max_metric_drop: float | None = _option(
        None, AMOUNT, MARKER | FUNCTION, "most that quantization may take off your metric"
    )
    min_metric: float | None = _option(
        None, SCORE, MARKER | FUNCTION, "least value of your metric for the quantized model"
    )
    # By the names in `BUDGETS`, each of which is an option.
    budgets: Mapping[str, float] = field(default_factory=dict)
    baseline: Path | None = _option(
        None, PATH, INI | FLAG, "the baseline file, than which no case may be worse"
    )
    update_baseline: bool = _option(False, SWITCH, FLAG, "record this run's passes in it")
    prune_baseline: bool = _option(
        False, SWITCH, FLAG, "in the update of a complete run, remove entries whose tests are gone"
    )
    max_regression: float = _option(
        5.0, AMOUNT, MARKER | INI, "percent by which a figure may be worse (default: 5)"
    )
    strict: bool = _option(
        False, SWITCH, INI | FLAG, "fail a case that has a warning, and a run that checks nothing"
    )
    ignore_warnings: tuple[str, ...] = _option(
        (),
        WARNING_CODES,
        _ANY_CHECK | INI | FLAG,
        "codes of the warnings that you accept. They do not fail a strict run",
    )

    # These say what happens after a failure.
    fixes: bool = _option(
        True, ON_OFF, INI | FLAG | COMMAND | FUNCTION, "try fixes for a failure (default: on)"
    )
    fix_seconds: float = _option(
        600.0,
        SECONDS,
        _ANY_CHECK | INI | FLAG,
        "how long the search for fixes may take, for one failure (default: 600)",
    )
    shrink: bool = _option(
        False,
        SWITCH,
        FLAG | COMMAND | FUNCTION,
        "cut a failing model down to the fewest ops that fail alike",
    )
    mend: Path | None = _option(
        None, FOLDER, FLAG, "write an export script for each test that fails, with which it passes"
    )
    minimize: str | None = _option(
        None, FIGURE, MEND, "go on from a pass, to the least of this within all limits"
    )

    # These ask for reports.
    report: bool = _option(False, SWITCH, FLAG, "print a matrix and each failure once")
    progress: bool = _option(
        True, ON_OFF, INI | FLAG | COMMAND, "show what a slow case is doing (default: on)"
    )
    json: Path | None = _option(None, PATH, FLAG | COMMAND, "write the JSON report")
    markdown: Path | None = _option(None, PATH, FLAG | COMMAND, "write the Markdown report")
    html: Path | None = _option(None, PATH, FLAG | COMMAND, "write the HTML report")
    artifacts: Path | None = _option(
        None, FOLDER, FLAG | COMMAND, "keep each case's .pte, graphs and logs"
    )
    bundle: Path | None = _option(
        None, FOLDER, FLAG | COMMAND, "write each pass's .pte, C header, test vectors and manifest"
    )

    # These set up the tools.
    no_cache: bool = _option(False, SWITCH, FLAG, "lower every case in full")
    cache_dir: Path | None = _option(
        None, FOLDER, COMMAND, "keep findings there, for quicker reruns"
    )
    timeout: float = _option(
        600.0,
        SECONDS,
        INI | COMMAND | FUNCTION,
        "seconds for one call of Vela or a runner (default: 600)",
    )
    fvp: Path | None = _option(
        None,
        PATH,
        INI | FLAG | COMMAND | FUNCTION,
        "the Corstone FVP, or its folder (default: its name on PATH)",
    )
    fvp_runner: Path | None = _option(
        None,
        PATH,
        FLAG | COMMAND | FUNCTION,
        "your own arm_executor_runner for the FVP (default: Arm's prebuilt firmware)",
    )
    fvp_runners: Mapping[str, Path] | None = _option(
        None, RUNNERS, INI, "runner ELFs, as lines of target=path", written_as="fvp_runner"
    )

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with these checked values, by the names in `OPTIONS`. None is the default."""
        limits = {**self.budgets, **values}
        budgets = {name: limits[name] for name in BUDGETS if limits.get(name) is not None}
        others = {
            name: getattr(Options, name) if value is None else value
            for name, value in values.items()
            if name not in BUDGETS
        }
        return replace(self, **others, budgets=budgets)

    @property
    def accuracy_limits(self) -> dict[str, float]:
        """The limits on accuracy that the user has set, or switched off."""
        return {key: limit for key in ACCURACY_LIMITS if (limit := getattr(self, key)) is not None}

    @property
    def limits(self) -> tuple[object, ...]:
        """All that turns findings into a status. What was found for a failure depends on it."""
        return self.allow, self.budgets, self.accuracy_limits, self.tolerance

    @property
    def report_files(self) -> dict[str, Path]:
        return {name: path for name in REPORT_FORMATS if (path := getattr(self, name))}


def _budget_options() -> dict[str, Option]:
    by_unit = sorted(FIGURES.values(), key=lambda figure: get_args(Unit).index(figure.unit))
    kinds = {
        "bytes": replace(WHOLE_AMOUNT, metavar="BYTES"),
        "milliseconds": replace(AMOUNT, metavar="MS"),
    }
    return {
        each.budget: Option(kinds.get(each.unit, WHOLE_AMOUNT), _ANY_CHECK, each.budget_help)
        for each in by_unit
        if each.budget and each.budget_help
    }


BUDGETS = _budget_options()
OPTIONS: dict[str, Option] = {}
for _field in fields(Options):
    OPTIONS |= BUDGETS if _field.name == "budgets" else {_field.name: _field.metadata["option"]}


def options_in(where: Where) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if where in option.where}


def spelled(name: str, where: Where) -> str:
    """An option's name as users write it in that place."""
    name = OPTIONS[name].written_as or name
    dashed = name.replace("_", "-")
    spellings = {INI: f"delegation_{name}", FLAG: f"--delegation-{dashed}"}
    spellings |= dict.fromkeys((COMMAND, MEND), f"--{dashed}")
    return spellings.get(where, name)


def checked_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Check the values of keyword arguments, whose names are known to be options."""
    return {name: OPTIONS[name].kind.check(name, value) for name, value in keys.items()}


def add_flags(add_argument: Callable[..., Any], where: Where) -> None:
    """Declare the flags to argparse. Their values stay text, and one that is not given is None."""
    for name, option in options_in(where).items():
        how: dict[str, Any] = {"metavar": option.kind.metavar}
        if option.kind.form == "switch":
            how = {"action": "store_true", "default": None}
        elif option.kind.form == "list" and where is COMMAND:
            how["action"] = "append"
        add_argument(spelled(name, where), help=option.help, **how)


def read_flags(arguments: Mapping[str, Any], where: Where) -> dict[str, Any]:
    """The checked values of the flags that were given. `arguments` is argparse's namespace."""
    values = {}
    for name in options_in(where):
        given = arguments.get(spelled(name, where).lstrip("-").replace("-", "_"))
        if given is not None:
            values[name] = read_typed(name, given, where)
    return values


def read_typed(name: str, given: Any, where: Where) -> Any:
    """Check what was typed as a flag or an ini key. argparse and pytest convert some of it."""
    kind, written = OPTIONS[name].kind, spelled(name, where)
    if kind.form == "list" and isinstance(given, list):
        given = " ".join(given)
    try:
        return kind.check(written, kind.from_text(given) if isinstance(given, str) else given)
    except DelegationSetupError as error:
        if str(error).startswith(written):
            raise
        place = f"the ini key {written}" if where is INI else written
        raise DelegationSetupError(f"In {place}: {error}") from None


# The budgets that a finished program can be held to. Only compiling it tells how long it takes.
PROGRAM_BUDGETS = [
    name for name in BUDGETS if FIGURES[BUDGET_FIGURES[name]].unit in ("bytes", "count")
]
