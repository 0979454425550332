"""Run Vela in the child process on the backend's behalf, and keep what it says."""

from __future__ import annotations

import csv
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from ...core.errors import ToolError
from ...core.findings import Bottleneck, Estimate, Estimates, LayerCost, Place
from ...execute.child import Child
from ...upstream.blame import call_out
from ...upstream.opened_files import note_read
from ...upstream.redirected_writes import for_writing
from .board import Flags, parse_flags
from .tosa import TosaGraph
from .vela_config import (
    Placement,
    builtin_folder,
    fitting_name,
    read_placement,
    with_section_renamed,
)

if TYPE_CHECKING:
    from torch.fx import Node

# ExecuTorch joins Vela's arguments with spaces and splits them again, paths included.
_COMMAND = re.compile(
    r"(?P<flags>.*) --output-dir=(?P<folder>.*)/output (?P=folder)/out\.tosa(?P<tail>.*)", re.DOTALL
)
# Vela prints these and then goes on, since only an assert would stop it and its wheel has none.
PRINTED_ERROR = re.compile(
    r"^(?:Error\b|Register command stream generator: |Invalid graph notation).*", re.MULTILINE
)
_MOST_ERRORS = 3


def run_vela(arguments: list[str]) -> None:
    """Runs in the child."""
    from ethosu.vela import vela

    if status := call_out(vela.main, arguments):
        raise ToolError(f"it returned status {status}")


@dataclass(frozen=True, kw_only=True)
class NodeOrigin(Place):
    """The node behind a TOSA operator. `op` is the torch function that made it, if known."""

    is_in_a_module: bool

    @classmethod
    def of(cls, node: Node, root: Path) -> NodeOrigin:
        from ...execute.graphs.sources import called_function, place_of

        function = called_function(node)
        place = replace(place_of(node, root), op="" if "quantize" in function else function)
        return cls(**vars(place), is_in_a_module=bool(node.meta.get("nn_module_stack")))

    def place(self, velas_name: str) -> Place:
        """A report prefers the name of the function that the user called to Vela's."""
        return replace(self.bare(), op=self.op or velas_name)


@dataclass(frozen=True)
class Compiled:
    tosa: bytes
    estimate: Estimate
    # The part of its SRAM that no other delegate can use.
    sram_weight_bytes: int
    # The clock of the system config.
    clock_mhz: float
    costs: list[LayerCost]
    # The node behind each TOSA operator, by the operator's position.
    origins: dict[int, NodeOrigin]
    # That position, by the offset at which the operator's commands end.
    operator_up_to: dict[int, int | None]
    flags: Flags
    # What Vela was called with, but for its files.
    arguments: list[str]
    printed_errors: list[str]


class VelaSession:
    """The Vela calls of one lowering: one for each delegate, and the probes.

    A probe is a call that one of the backend's passes makes to see whether Vela takes a graph.
    """

    def __init__(self, child: Child, root: Path, locate_ini: Callable[[str], Path]) -> None:
        self.by_payload: dict[bytes, Compiled] = {}
        self.log = ""
        self.last_input = b""
        # A probe swallows every error. A crash says nothing about its graph, so it is kept here.
        self.crash: Exception | None = None
        self._child, self._root = child, root
        self._locate_ini = locate_ini
        self._last: Compiled | None = None
        # The nodes of the delegate that is being compiled, by name.
        self._nodes: dict[str, Node] = {}
        # What they came to, if the delegate was compiled before.
        self._origins: dict[int, NodeOrigin] = {}

    def main(self, words: list[str]) -> None:
        try:
            self._compile(words)
        except Exception as error:
            if not isinstance(error, ToolError) or error.transient:
                self.crash = error
            raise

    def _compile(self, words: list[str]) -> None:
        command = _COMMAND.fullmatch(" ".join(words))
        if command is None:
            raise ToolError(f"This ExecuTorch calls Vela in an unknown way: {' '.join(words)}")
        # A compile spec can name a folder of the user's for these files.
        folder = Path(for_writing(command["folder"])).absolute()
        flags = parse_flags(command["flags"])
        given_ini = flags.get("--config", "")
        ini = self._locate_ini(given_ini)
        # The child has another working folder. Vela finds its own files by their short names.
        ini_for_child = given_ini if ini.is_relative_to(builtin_folder()) else ini
        before, config, after = command["flags"].partition(f" --config={given_ini} ")
        arguments = [
            *before.split(),
            *([f"--config={ini_for_child}"] if config else []),
            *after.split(),
        ]
        # A `lower` function can name more files among its flags.
        for value in (word.rpartition("=")[2] for word in arguments):
            if Path(value).is_absolute():
                note_read(value)
        self.last_input = (folder / "out.tosa").read_bytes()
        self._last = self._call(arguments, flags, ini, folder)

    def _call(self, arguments: list[str], flags: Flags, ini: Path, folder: Path) -> Compiled:
        tosa, output = folder / "out.tosa", folder / "output"
        command = [*arguments, *DATABASE_FLAGS, f"--output-dir={output}", str(tosa)]
        try:
            self._run(command)
        finally:
            self.log += f"$ vela {' '.join(command)}\n{self._child.output}\n"
        summary = output / f"out_summary_{flags['--system-config']}.csv"
        estimate, sram_weights, clock_mhz = _read_summary(summary, read_placement(ini, flags))
        graph, database = tosa.read_bytes(), read_database(output / "out_debug.xml")
        nodes = _nodes_by_position(TosaGraph(graph), self._nodes)
        origins = self._origins or {n: NodeOrigin.of(node, self._root) for n, node in nodes.items()}
        return Compiled(
            tosa=graph,
            estimate=estimate,
            sram_weight_bytes=sram_weights,
            clock_mhz=clock_mhz,
            costs=op_costs(database, origins),
            origins=origins,
            operator_up_to=operators_of_commands(database),
            flags=flags,
            arguments=arguments,
            printed_errors=list(dict.fromkeys(PRINTED_ERROR.findall(self._child.output))),
        )

    def _run(self, command: list[str]) -> None:
        """A crash that recurs is a finding like any other, so a rerun need not lower again."""
        for is_second_try in (False, True):
            try:
                self._child.call("Vela", run_vela, command)
            except ToolError as error:
                if error.inconclusive or not error.transient:
                    raise
                if is_second_try:
                    self.crash = ToolError(str(error), transient=False)
                    raise self.crash from None
            else:
                return

    def _with_cycles_of_its_own_bus(self, compiled: Compiled, name: str) -> Compiled:
        """Compile it again under a name that suits the NPU, and take only the cycles from that."""
        given = compiled.flags["--system-config"]
        content = self._locate_ini(compiled.flags["--config"]).read_bytes()
        with tempfile.TemporaryDirectory(prefix="delegation-") as temporary:
            folder, ini = Path(temporary), Path(temporary, "renamed.ini")
            ini.write_bytes(with_section_renamed(content, given, name))
            (folder / "out.tosa").write_bytes(compiled.tosa)
            changed = {"--config": str(ini), "--system-config": name}
            arguments = [a for a in compiled.arguments if a.partition("=")[0] not in changed]
            arguments += [f"{flag}={value}" for flag, value in changed.items()]
            timed = self._call(arguments, compiled.flags | changed, ini, folder)
        # The two schedules can have other operations. Those of one layer are added up later.
        costs = [
            *(replace(cost, cycles=0) for cost in compiled.costs),
            *(replace(cost, sram_bytes=0, weight_bytes=0) for cost in timed.costs),
        ]
        estimate = replace(compiled.estimate, cycles=timed.estimate.cycles)
        return replace(compiled, estimate=estimate, costs=costs)

    def note_node(self, node: Node) -> None:
        self._nodes[node.name] = node

    def note_origins(self, origins: dict[int, NodeOrigin]) -> None:
        self._origins = origins

    def note_delegate(self, payload: bytes) -> None:
        assert self._last is not None
        compiled = self._last
        if name := fitting_name(compiled.flags):
            compiled = self._with_cycles_of_its_own_bus(compiled, name)
        self.by_payload[payload] = compiled
        self._nodes, self._origins = {}, {}


def printed_failure(compiled: list[Compiled]) -> ToolError | None:
    """An error that Vela printed for a delegate. A probe's errors do not count."""
    if not (errors := [line for each in compiled for line in each.printed_errors]):
        return None
    first = "Vela printed an error and went on, so its commands for the NPU cannot be trusted:"
    return ToolError("\n    ".join([first, *errors[:_MOST_ERRORS]]), transient=False)


def combine(compiled: list[Compiled], clock_mhz: float | None) -> Estimates:
    """Delegates run one after another: they share working memory, and the rest adds up.

    Vela takes each memory's speed as a share of the NPU's clock, so that changes no cycle count.
    """
    clock_mhz = clock_mhz or compiled[0].clock_mhz
    delegates = [each.estimate for each in compiled]
    working = max(each.estimate.sram_bytes - each.sram_weight_bytes for each in compiled)
    cycles = sum(each.cycles for each in delegates)
    return Estimates(
        sram_bytes=working + sum(each.sram_weight_bytes for each in compiled),
        flash_bytes=sum(each.flash_bytes for each in delegates),
        dram_bytes=max(each.dram_bytes for each in delegates),
        cycles=cycles,
        per_delegate=tuple(delegates),
        milliseconds=cycles / (clock_mhz * 1000),
        clock_mhz=float(clock_mhz),
    )


def _read_summary(summary: Path, placement: Placement | None) -> tuple[Estimate, int, float]:
    """The figures, how much of the SRAM holds weights, and the clock in MHz."""
    import numpy as np

    (row,) = csv.DictReader(summary.read_text(encoding="utf-8").splitlines())

    def used(memory: str) -> int:
        return round(float(row[f"{memory}_memory_used"]) * 1024)

    flash, dram = used("on_chip_flash") + used("off_chip_flash"), used("dram")
    if row["weights_storage_area"] == "DRAM":
        # Vela then reports no flash, but the firmware image still has to hold the weights.
        with np.load(summary.with_name("out_vela.npz")) as compiled:
            flash = compiled["weight_data"].nbytes
        dram = max(0, dram - flash)
    # Where the ini file leaves a port or an area out, Vela's default is SRAM.
    sram_weights = used("on_chip_flash") if placement is None or placement.weights_in_sram else 0
    estimate = Estimate(
        sram_bytes=used("sram") + sram_weights,
        flash_bytes=flash,
        dram_bytes=dram,
        cycles=round(float(row["cycles_total"])),
    )
    return estimate, sram_weights, float(row["core_clock"]) / 1e6


# Where each operation of the NPU comes from and what it costs, from Vela's debug database.

# These flags go to Vela alone. In the compile spec, they would end up in the `.pte`.
DATABASE_FLAGS = ("--verbose-performance", "--enable-debug-db")

# By a table's name, its rows by their ids. Those of the commands have offsets in place of ids.
Database = dict[str, dict[str, dict[str, str]]]


def read_database(file: Path) -> Database:
    tables = ElementTree.parse(file).getroot()
    return {
        table.attrib["name"]: {
            row.get("id") or row["offset"]: row
            for row in csv.DictReader((table.text or "").strip().splitlines())
        }
        for table in tables
        if table.attrib["name"] in ("source", "optimised", "queue", "perf", "perf_debug")
    }


def op_costs(database: Database, origins: Mapping[int, NodeOrigin]) -> list[LayerCost]:
    costs = []
    for key, row in database.get("perf", {}).items():
        position = _position_of(database, row)
        details = database.get("perf_debug", {}).get(key, {})
        origin, name = (
            None if position is None else origins.get(position),
            f"vela.{row['operator']}",
        )
        # What the backend adds of its own, such as a transpose, goes by Vela's name for it.
        is_the_users = origin and (origin.module or origin.source)
        costs.append(
            LayerCost(
                **vars(origin.place(name) if origin and is_the_users else Place(op=name)),
                cycles=int(row["op_cycles"]),
                sram_bytes=int(row["staging_usage"]),
                weight_bytes=int(details.get("weight_total_bytes") or 0),
                waits_for=_bottleneck(row, details),
            )
        )
    return costs


def _bottleneck(row: Mapping[str, str], details: Mapping[str, str]) -> Bottleneck | None:
    """The NPU computes while it uses its memories, so Vela takes the longest of these times."""

    def accessing(*kinds: str) -> int:
        memories = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
        return max(sum(int(details.get(f"{m}{k}_ac") or 0) for k in kinds) for m in memories)

    transfer = int(details.get("weight_transfer_cycles") or 0)
    times: dict[Bottleneck, int] = {
        "arithmetic": int(row["npu_cycles"]),
        "weights": max(accessing("Weights", "Scales"), transfer),
        "activations": accessing("FeatureMap"),
    }
    return max(times, key=times.__getitem__) if details and int(row["op_cycles"]) else None


def operators_of_commands(database: Database) -> dict[int, int | None]:
    """By the offset at which the commands for it end, the position of a TOSA operator."""
    optimised = database.get("optimised", {})
    return {
        int(offset): _position_of(database, optimised.get(row["optimised_id"], {}))
        for offset, row in database.get("queue", {}).items()
    }


def _position_of(database: Database, row: Mapping[str, str]) -> int | None:
    """The position of the TOSA operator that a row comes from. Vela calls it `ext_key`."""
    key = database["source"].get(row.get("source_id", ""), {}).get("ext_key", "")
    return int(key) if key.isdigit() else None


def _nodes_by_position(graph: TosaGraph, nodes: Mapping[str, Node]) -> dict[int, Node]:
    """The node behind each TOSA operator, by its position. `nodes` go by their names."""
    # With control flow, a position does not say which block is meant.
    if graph.has_control_flow:
        return {}
    origins, node = {}, None
    # A node's last operator writes a tensor with its name. Those before it are its helpers.
    for operator in reversed(graph.operators):
        if operator.outputs:
            node = nodes.get(operator.outputs[0].decode(), node)
        if node is not None:
            origins[operator.position] = node
    return origins
