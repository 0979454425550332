"""The command's options and its help. An option that is not given is None."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..backends import TARGET_NAMES
from ..core.errors import DelegationSetupError
from ..core.options import COMMAND, LAYOUT_NAMES, MEND, REPORT_FORMATS, Options, add_flags


def _listed(names: Sequence[str]) -> str:
    return textwrap.indent(textwrap.fill(", ".join(names), 76, break_on_hyphens=False), "  ")


_CHECK_DESCRIPTION = """\
Quantize, export and lower a model under several input layouts. It fails if an
op stays on the CPU, the numbers come out wrong, quantization ruins the model,
or a budget is exceeded.

MODEL is one of:
  file.py:function  a function without arguments that returns (model, inputs)
  file.py           a file with ModelUnderTest and ModelInputs, as Arm's
                    aot_arm_compiler takes it
  model.pt2         a program from torch.export.save, with its example inputs.
                    Loading one can run code: check only files that you trust
  model.pte         a finished program, or a .bpte. It shows where each op runs,
                    its board, its memory and that it runs. To check its numbers
                    too, give its model as MODEL and the file as --program"""

_CHECK_EPILOG = f"""\
targets:
{_listed(TARGET_NAMES)}
  or a pattern in quotes, such as 'ethos-u55-*'
  or file.py:NAME, a variable that holds a Backend or an EthosU

layouts:
{_listed(LAYOUT_NAMES)}

examples:
  pytest-delegation check model.pt2 --target ethos-u55-128,ethos-u85-256
  pytest-delegation check models.py:build --target ethos-u55-128 \\
      --layouts given --calibration frames.npy --max-sram 65536
  pytest-delegation check model.py --target 'ethos-u55-*' --clock-mhz 400 \\
      --max-ms 10 --max-ram 262144
  pytest-delegation check model.py --program model.pte --target ethos-u55-128 \\
      --bundle firmware
  pytest-delegation check models.py:stream --target ethos-u55-128 --methods \\
      --state step=1=1 --calibration step=frames.npy
  pytest-delegation check model.pte --target ethos-u55-128 --allow aten.topk=1

exit status: 0 if every case passed, 1 if any failed, 2 for misuse"""

_MEND_DESCRIPTION = """\
Change a model until it passes: its ops on the CPU, the faults of the tools, its
accuracy and its budgets. Then write an export script that makes these changes
and needs only torch and ExecuTorch, and check that script in a fresh process.

A file that mend did not write, or that was edited since, is never replaced."""

_MEND_EPILOG = """\
examples:
  pytest-delegation mend models.py:build --target ethos-u55-128 --out ship.py
  pytest-delegation mend model.pt2 --target ethos-u55-128 --out ship.py \\
      --calibration frames.npy --minimize ram --max-ms 30 --bundle firmware

exit status: 0 if the model passes with the script, 1 if not, 2 for misuse"""

_DIFF_DESCRIPTION = """\
Show what has changed from OLD to NEW, as after an upgrade of ExecuTorch. Each is
a baseline or a JSON report, of this release or an earlier one."""

_DIFF_EPILOG = """\
examples:
  pytest-delegation diff before.json after.json
  pytest-delegation diff delegation-baseline.json report.json --markdown=diff.md

exit status: 0 if no case got worse, 1 if any did, 2 for misuse"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-delegation",
        description="Check that a PyTorch model runs wholly and correctly on an Arm Ethos-U NPU.",
        epilog="For a command's options and examples: pytest-delegation COMMAND --help",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version('pytest-delegation')}"
    )
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    check = commands.add_parser(
        "check",
        help="check a .pt2, a .pte or a file.py:function on one or more targets",
        usage="%(prog)s MODEL --target A,B [options]",
        description=_CHECK_DESCRIPTION,
        epilog=_CHECK_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    check.add_argument("model", metavar="MODEL", help="what to check; see above")
    program = "judge this finished .pte or .bpte, and hold it against MODEL"
    check.add_argument("--program", type=Path, metavar="FILE.pte", help=program)
    _add_shared(check)
    mend = commands.add_parser(
        "mend",
        help="write an export script with which a model passes",
        usage="%(prog)s MODEL --target T --out FILE.py [options]",
        description=_MEND_DESCRIPTION,
        epilog=_MEND_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    mend.add_argument("model", metavar="MODEL", help="as for check, but no .pte")
    mend.add_argument("--out", type=Path, required=True, metavar="FILE.py", help="the script")
    mend.set_defaults(program=None)
    add_flags(mend.add_argument, MEND)
    _add_shared(mend)
    diff = commands.add_parser(
        "diff",
        help="show what has changed between two baselines or JSON reports",
        description=_DIFF_DESCRIPTION,
        epilog=_DIFF_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _add_diff(diff)
    return parser


def _add_shared(parser: argparse.ArgumentParser) -> None:
    verbose = "print each case as it ends, and all notes"
    parser.add_argument("-v", "--verbose", action="store_true", default=None, help=verbose)
    add_flags(parser.add_argument, COMMAND)
    _add_recipe(parser)
    _add_board(parser)


def _add_diff(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="the earlier file")
    add("new", type=Path, metavar="NEW", help="the later file")
    limit = f"how much worse a figure may be (default: {Options.max_regression:g})"
    add("--max-regression", type=float, metavar="PERCENT", help=limit)
    add(
        "--markdown", type=Path, metavar="PATH", help="write it as Markdown too; - prints only that"
    )


def early_report_files(arguments: Sequence[str] | None) -> dict[str, Path]:
    """The reports that `check` is asked for, even if other arguments are wrong."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in REPORT_FORMATS:
        parser.add_argument(f"--{name}", type=Path, nargs="?")
    known, rest = parser.parse_known_args(arguments)
    return {name: path for name, path in vars(known).items() if path and rest[:1] != ["diff"]}


def _add_recipe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("recipe").add_argument
    calibration = "stacked input samples, as a .npz for several inputs (default: the example input)"
    add("--calibration", action="append", metavar="FILE.npy", help=calibration)
    evaluation = "stacked samples to judge accuracy on (default: the calibration data)"
    add("--evaluation", action="append", metavar="FILE.npy", help=evaluation)
    state = "the outputs that are fed back: 1=1 gives input 1 the output 1 of the call before"
    add("--state", action="append", metavar="IN=OUT,...", help=state)
    for flag, description in {
        "--methods": "MODEL's inputs are a dict by method. Give the three above as METHOD=VALUE",
        "--quantized-io": "the program takes and returns integers",
        "--no-quantize": "lower the float model as it is",
        "--no-strict": "export with strict=False",
    }.items():
        add(flag, action="store_true", default=None, help=description)


def _add_board(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("board, for every Ethos-U target").add_argument
    add("--system-config", metavar="NAME", help="a System_Config of Vela's ini file")
    add("--memory-mode", metavar="NAME", help="a Memory_Mode of it, such as Sram_Only")
    add("--config-ini", metavar="FILE.ini", help="your own Vela ini file")
    flags = "more for Vela, as in --extra-flags=--optimise=Size"
    add("--extra-flags", action="append", metavar="FLAGS", help=flags)
    clock = "the NPU's clock, for --max-ms (default: the system config's)"
    add("--clock-mhz", type=float, metavar="MHZ", help=clock)
    add("--max-scratch-size", type=int, metavar="BYTES", help="the firmware's NPU scratch arena")


def per_method(
    name: str, texts: Sequence[str] | None, has_methods: bool | None, read: Callable[[str], Any]
) -> Any:
    """The value of an option. With `--methods`, it is given once for each method that has one."""
    if not texts:
        return None
    if not has_methods:
        # As for any other option, the last one counts.
        return read(texts[-1])
    pairs = [text.partition("=") for text in texts]
    if not all(method.isidentifier() and value for method, _, value in pairs):
        raise DelegationSetupError(f"With --methods, write --{name} METHOD=VALUE for each method.")
    return {method: read(value) for method, _, value in pairs}


def read_state(text: str) -> dict[int, int]:
    """`none` says that the model has no state, whatever its data shows."""
    pairs = [] if text == "none" else [pair.partition("=") for pair in text.split(",")]
    try:
        return {int(given): int(returned) for given, _, returned in pairs}
    except ValueError:
        raise DelegationSetupError(
            f"--state needs the positions of inputs and outputs, as in 1=1,2=3, or none: {text!r}."
        ) from None


# What the command is asked to check: a file, or a function in one.


@dataclass(frozen=True)
class ModelSource:
    """The command's MODEL. Telling its kind needs no torch, so a slip is refused at once."""

    file: Path
    # Only a `.py` file has one, unless it is written for Arm's compiler.
    function: str = ""

    @classmethod
    def parse(cls, text: str) -> ModelSource:
        file, _, function = text.rpartition(":")
        # Colons in a row, because pytest writes them so.
        file = file.rstrip(":")
        return cls(Path(file), function) if file.endswith(".py") else cls(Path(text))

    @property
    def kind(self) -> str:
        suffix = self.file.suffix.lower()
        return ".pte" if suffix == ".bpte" else suffix

    def require_usable(self) -> None:
        require_readable(self.file)
        if self.kind not in (".py", ".pt2", ".pte"):
            raise DelegationSetupError(
                f"{self.file} is not a .pt2, a .pte or a file.py:function. For a checkpoint, "
                "write a function that loads it and returns (model, inputs)."
            )


def require_readable(file: Path) -> None:
    try:
        file.open("rb").close()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read {file}: {error.strerror}.") from None
