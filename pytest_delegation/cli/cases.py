"""From the command's options to its results, one case at a time."""

from argparse import Namespace
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api.keys import MARKER_KEYS, parse_keys
from ..api.own_program import judge_program
from ..api.plan import build_plan, build_policy
from ..api.request import Request
from ..backends import EthosU
from ..engine.case import Case
from ..records.errors import DelegationSetupError
from ..records.policy import PROGRAM_BUDGETS
from ..records.recipe import Recipe
from ..records.result import Result
from ..records.settings import DEFAULT_TIMEOUT, Inquiry, Settings, valid_timeout
from ..report.files import REPORT_FORMATS
from .model_source import ModelSource

_BOARD_OPTIONS = ("system_config", "memory_mode", "config_ini", "extra_flags", "max_scratch_size")
_PTE_OPTIONS = ("command", "model", "target", "allow", "quantized_io", *PROGRAM_BUDGETS)
_PTE_WARNING = "A .pte shows placement and memory only. Its numbers were not compared."


def results_of(options: Namespace, source: ModelSource) -> Generator[Result, None, None]:
    source.require_usable()
    return _of_pte(options, source) if source.kind == ".pte" else _of_model(options, source)


def _of_pte(options: Namespace, source: ModelSource) -> Generator[Result, None, None]:
    for name, value in vars(options).items():
        if value is not None and name not in {*_PTE_OPTIONS, *_BOARD_OPTIONS, *REPORT_FORMATS}:
            raise DelegationSetupError(
                f"--{name.replace('_', '-')} does not apply to a .pte, which is lowered already. "
                "Drop it, or check the model as a .pt2 or a file.py:function."
            )
    keys = _marker_keys(options)
    policy, quantized_io = build_policy(keys), bool(options.quantized_io)
    for target in keys["target"]:
        result = judge_program(source.file, target, policy, quantized_io)
        yield replace(result, warnings=(*result.warnings, _PTE_WARNING))


def _of_model(options: Namespace, source: ModelSource) -> Generator[Result, None, None]:
    plan = build_plan(_marker_keys(options))
    settings = _settings(options)
    recipe = Recipe(
        quantize=not options.no_quantize,
        quantized_io=bool(options.quantized_io),
        strict=not options.no_strict,
    )

    # Only now, because these import torch, and all the errors above should come at once.
    from ..api.cases import run_plan
    from ..artifacts.folder import folder_name
    from .loading import load_array, load_model

    def artifacts(case: Case) -> Path | None:
        root: Path | None = options.artifacts
        return root / folder_name(f"{options.model}[{case.id}]", 0) if root else None

    data = {
        n: load_array(file) for n, file in _given(options, ("calibration", "evaluation")).items()
    }
    request = Request(*load_model(source), recipe=recipe, **data)
    inquiry = Inquiry(fixes=options.fixes != "off", shrink=bool(options.shrink))
    yield from run_plan(
        request, plan, settings, inquiry, cache=options.cache_dir, artifacts=artifacts
    )


def _marker_keys(options: Namespace) -> dict[str, Any]:
    keys = _given(options, MARKER_KEYS)
    if "allow" in keys:
        keys["allow"] = dict(keys["allow"])
    if board := _given(options, _BOARD_OPTIONS):
        names = keys["target"]
        keys["target"] = [EthosU(n, **board) if n.startswith("ethos-u") else n for n in names]
        if keys["target"] == names:
            flag = next(iter(board)).replace("_", "-")
            raise DelegationSetupError(f"--{flag} needs an Ethos-U among the targets.")
    keys["target"] = list(map(_loaded, keys["target"]))
    return parse_keys(keys)


def _loaded(target: object) -> object:
    if not isinstance(target, str) or ".py:" not in target:
        return target
    from .loading import load_target

    file, _, name = target.rpartition(":")
    return load_target(Path(file), name)


def _given(options: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: v for name, v in vars(options).items() if name in names and v is not None}


def _settings(options: Namespace) -> Settings:
    timeout = DEFAULT_TIMEOUT if options.timeout is None else options.timeout
    return Settings(
        timeout=valid_timeout("--timeout", timeout),
        fvp=options.fvp,
        fvp_runner_override=options.fvp_runner,
    )
