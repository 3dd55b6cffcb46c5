"""How commands print: tables, JSON and warnings, with nothing in them that a terminal would obey."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

_COLUMNS_OF_A_PIPE = 10_000  # whoever reads it wants paths and ids whole


def table(*headings: str) -> Table:
    """Headings that start with a space are those of numbers."""
    columns = [
        Column(heading.strip(), justify="right" if heading[:1] == " " else "left", overflow="fold")
        for heading in headings
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(rows: Table) -> None:
    width = None if sys.stdout.isatty() else _COLUMNS_OF_A_PIPE
    Console(markup=False, highlight=False, emoji=False, width=width).print(rows)  # users' text is never markup


def printable(text: object) -> str:
    """A document or a model must not be able to send escape codes to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", str(text))


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"jori: warning: {warning}", file=sys.stderr)


def print_json(value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    print(re.sub("[\x7f-\x9f]", lambda control: f"\\u{ord(control[0]):04x}", text))  # a terminal would obey these
