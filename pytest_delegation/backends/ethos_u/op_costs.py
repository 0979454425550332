"""What each operation of the NPU costs, from Vela's debug database."""

from __future__ import annotations

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from ..protocol import OpCost

if TYPE_CHECKING:
    from torch.fx import Node

# They go to Vela alone. In the compile spec, they would end up in the `.pte`.
DATABASE_FLAGS = ("--verbose-performance", "--enable-debug-db")

# By a table's name, its rows by their ids.
Database = dict[str, dict[str, dict[str, str]]]


def read_database(folder: Path) -> Database:
    tables = ElementTree.parse(folder / "out_debug.xml").getroot()
    return {
        table.attrib["name"]: {
            row["id"]: row for row in csv.DictReader((table.text or "").strip().splitlines())
        }
        for table in tables
        if table.attrib["name"] in ("source", "perf", "perf_debug")
    }


def op_costs(database: Database, tosa: bytes, nodes: Mapping[str, Node]) -> list[OpCost]:
    """`nodes` are those that the TOSA graph was written from, by name."""
    origins = _origins(tosa, nodes)
    costs = []
    for key, row in database.get("perf", {}).items():
        source = database["source"].get(row["source_id"], {})
        weights = database.get("perf_debug", {}).get(key, {}).get("weight_total_bytes")
        costs.append(
            OpCost(
                name=f"vela.{row['operator']}",
                node=origins.get(source.get("ext_key", "")),
                cycles=int(row["op_cycles"]),
                sram_bytes=int(row["staging_usage"]),
                weight_bytes=int(weights or 0),
            )
        )
    return costs


def _origins(tosa: bytes, nodes: Mapping[str, Node]) -> dict[str, Node | None]:
    """By the position of each TOSA operator, which is what Vela calls its `ext_key`."""
    from tosa.TosaGraph import TosaGraph

    graph = TosaGraph.GetRootAs(tosa)
    # With control flow, a position does not say which block is meant.
    if graph.RegionsLength() > 1:
        return {}
    block = graph.Regions(0).Blocks(0)
    origins, node = {}, None
    # A node's last operator writes a tensor with its name. Those before it are its helpers.
    for position in reversed(range(block.OperatorsLength())):
        operator = block.Operators(position)
        if operator.OutputsLength():
            node = nodes.get(operator.Outputs(0).decode(), node)
        origins[str(position)] = node
    return origins
