"""The command's options and its help. An option that is not given is None."""

import argparse
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ..api.keys import NUMERICS
from ..backends import TARGET_NAMES
from ..records.layout_names import LAYOUT_NAMES
from ..records.policy import DEFAULT_MAX_REGRESSION
from ..records.settings import DEFAULT_TIMEOUT
from ..report.files import REPORT_FORMATS

_CHECK_DESCRIPTION = """\
Quantize, export and lower a model under several input layouts. It fails if an
op stays on the CPU, the numbers come out wrong, quantization ruins the model,
or a budget is exceeded.

MODEL is one of:
  file.py:function  a function without arguments that returns (model, inputs)
  model.pt2         a program from torch.export.save, with its example inputs.
                    Loading one can run code: check only files that you trust
  model.pte         a finished program, or a .bpte. It shows where each op runs,
                    the board that it is for and its memory, but not its numbers
                    or cycles"""

_CHECK_EPILOG = f"""\
targets:
{textwrap.indent(textwrap.fill(", ".join(TARGET_NAMES), 76, break_on_hyphens=False), "  ")}
  or file.py:NAME, a variable that holds a Backend or an EthosU

examples:
  pytest-delegation check model.pt2 --target ethos-u55-128,ethos-u85-256
  pytest-delegation check models.py:build --target ethos-u55-128 \\
      --layouts given --calibration frames.npy --max-sram 65536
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
    groups = (_add_cases, _add_limits, _add_recipe, _add_board, _add_inquiry, _add_reports)
    for add_group in (*groups, _add_tools):
        add_group(check)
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
    limit = f"how much worse a figure may be (default: {DEFAULT_MAX_REGRESSION:g})"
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


def _add_cases(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cases").add_argument
    add("--target", type=_names, action="extend", required=True, metavar="A,B", help="see below")
    layouts = f"strides of the input (default: all that suit the target): {', '.join(LAYOUT_NAMES)}"
    add("--layouts", type=_names, action="extend", metavar="A,B", help=layouts)


def _add_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what passes").add_argument
    allow = "CPU ops that you accept, with the most of each: aten.argmax=1"
    add("--allow", type=_counted_ops, action="extend", metavar="OP=N,...", help=allow)
    add("--numerics", choices=NUMERICS, help="where to compare the numbers (default: host)")
    tolerance = "largest difference, in quantization steps (default: measured)"
    add("--tolerance", type=float, metavar="STEPS", help=tolerance)
    sqnr = "least SQNR, quantized against float, or off (default: 3)"
    add("--min-sqnr", type=_decibels, metavar="DB", help=sqnr)
    agreement = "least share of samples that keep the float model's top class"
    add("--min-agreement", type=float, metavar="SHARE", help=agreement)
    add("--max-delegates", type=int, metavar="N", help="most parts that run on the target")
    add("--max-ram", type=int, metavar="BYTES", help="most writable memory, all told")
    add("--max-pte", type=int, metavar="BYTES", help="largest .pte file")
    add("--max-sram", type=int, metavar="BYTES", help="most SRAM for the NPU")
    add("--max-flash", type=int, metavar="BYTES", help="most flash for the NPU's weights")
    add("--max-cycles", type=int, metavar="N", help="most NPU cycles, as Vela estimates them")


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
    add("--max-scratch-size", type=int, metavar="BYTES", help="the firmware's NPU scratch arena")


def _add_inquiry(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("after a failure").add_argument
    add("--fixes", choices=("on", "off"), help="try fixes, and show those that help (default: on)")
    shrink = "cut the model down to the fewest ops that fail alike"
    add("--shrink", action="store_true", default=None, help=shrink)


def _add_reports(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reports").add_argument
    for name in REPORT_FORMATS:
        add(f"--{name}", type=Path, metavar="PATH", help=f"write the {name} report")
    add("--artifacts", type=Path, metavar="DIR", help="keep each case's .pte, graphs and logs")


def _add_tools(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tools").add_argument
    add("--cache-dir", type=Path, metavar="DIR", help="keep findings there, for quicker reruns")
    timeout = f"for one call of Vela or a runner (default: {DEFAULT_TIMEOUT:g})"
    add("--timeout", type=float, metavar="SECONDS", help=timeout)
    add("--fvp", type=Path, metavar="PATH", help="the Corstone FVP (default: its name on PATH)")
    add("--fvp-runner", type=Path, metavar="PATH", help="the semihosting runner ELF")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _decibels(text: str) -> float | str:
    try:
        return text if text == "off" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a number of dB, or off, not {text!r}") from None


def _counted_ops(text: str) -> list[tuple[str, int]]:
    pairs = (entry.partition("=") for entry in _names(text))
    try:
        return [(op, int(count)) for op, _, count in pairs]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give each op with the most of it, as in aten.argmax=1, not {text!r}"
        ) from None
