"""Pieces of Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence


def code(text: str) -> str:
    text = " ".join(text.splitlines())
    fence = backticks(text, at_least=1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def code_cell(text: str) -> str:
    return code(text).replace("|", r"\|")


def backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(texts: Sequence[str], numbers: Sequence[str] = ()) -> str:
    rules = ["---"] * len(texts) + ["---:"] * len(numbers)
    return f"{table_line([*texts, *numbers])}\n{table_line(rules)}"
