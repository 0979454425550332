"""The command's options and its help. An option that is not given is None."""

import argparse
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ..backends import TARGET_NAMES
from ..options import COMMAND, LAYOUT_NAMES, REPORT_FORMATS, Options, add_flags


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
  pytest-delegation check model.pte --target ethos-u55-128 --allow aten.topk=1

exit status: 0 if every case passed, 1 if any failed, 2 for misuse"""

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
    parser.add_argument("--version", action="version", version=version("pytest-delegation"))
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
    add_flags(check.add_argument, COMMAND)
    _add_recipe(check)
    _add_board(check)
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
    calibration = "stacked input samples (default: the example input)"
    add("--calibration", type=Path, metavar="FILE.npy", help=calibration)
    evaluation = "stacked samples to judge accuracy on (default: the calibration data)"
    add("--evaluation", type=Path, metavar="FILE.npy", help=evaluation)
    for flag, description in {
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
