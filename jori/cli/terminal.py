"""How commands print: tables, JSON and warnings, with nothing in them that a terminal would obey."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from jori.infra.escaping import printable, printable_json

_COLUMNS_WHEN_PIPED = 10_000  # whoever reads it wants paths and ids whole


class _PrintableTable(Table):
    def add_row(self, *cells: Any, **options: Any) -> None:
        super().add_row(*(printable(cell) if isinstance(cell, str) else cell for cell in cells), **options)


def table(*headings: str) -> Table:
    """Headings that start with a space are those of numbers."""
    columns = [
        Column(printable(heading.strip()), justify="right" if heading[:1] == " " else "left", overflow="fold")
        for heading in headings
    ]
    return _PrintableTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(rows: Table) -> None:
    width = None if sys.stdout.isatty() else _COLUMNS_WHEN_PIPED
    Console(markup=False, highlight=False, emoji=False, width=width).print(rows)  # users' text is never markup


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"jori: warning: {warning}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(printable_json(json.dumps(value, indent=2, ensure_ascii=False)))
