"""Name a quantizer's settings that match nothing. Upstream ignores them in silence."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

from torch.fx import GraphModule

from ..graphs.run import Program


def idle_settings(quantizer: Any, exported: Program, converted: GraphModule) -> list[str]:
    """A warning for each. One quantizer may serve several models, so it is no error."""
    stacks = (node.meta.get("nn_module_stack") or {} for node in exported.graph.nodes)
    paths = (path.removeprefix("L['self'].") for stack in stacks for path, _ in stack.values())
    existing = {
        "module": dict.fromkeys(paths),
        "node": dict.fromkeys(node.name for node in converted.graph.nodes),
    }
    return [
        _warning(kind, name, existing[kind])
        for kind, name in dict.fromkeys(_names_in(quantizer))
        if name not in existing[kind]
    ]


def _names_in(quantizer: Any) -> Iterator[tuple[str, str]]:
    """Arm's quantizer wraps one that has a finder for each setting. Older ones have a table."""
    fields = vars(quantizer)
    yield from (("module", name) for name in fields.get("module_name_config", ()))
    finder = fields.get("node_finder")
    yield from (("module", name) for name in getattr(finder, "module_names", ()))
    yield from (("node", name) for name in getattr(finder, "names", ()))
    for inner in (fields.get("quantizer"), *getattr(quantizer, "quantizers", ())):
        if inner is not None:
            yield from _names_in(inner)


def _warning(kind: str, name: object, existing: Collection[str]) -> str:
    names = [each for each in existing if each]
    # The likeliest slip is to leave out the modules around it.
    nearest = [each for each in names if each.endswith(f".{name}")]
    nearest += get_close_matches(str(name), names, n=1, cutoff=0)
    advice = f" The nearest is {nearest[0]!r}." if nearest else ""
    return f"set_{kind}_name({name!r}) does nothing: no {kind} that runs has this name.{advice}"
