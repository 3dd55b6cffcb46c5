"""What commands print on stdout."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from jori.schemas.manifest import Manifest, Stage

# Users' text is never read as markup.
out = Console(markup=False, highlight=False, emoji=False)
_REASONS_SHOWN = 2


def table(*headings: str) -> Table:
    """Headings that start with a space are those of numbers."""
    columns = [
        Column(heading.strip(), justify="right" if heading[:1] == " " else "left", overflow="fold")
        for heading in headings
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def kept(stages: Sequence[Stage]) -> int:
    return stages[-1].entered - stages[-1].rejected


def print_version(output: str, manifest: Manifest) -> None:
    funnel = table("stage", " in", " rejected", "mostly for")
    for stage in manifest.stages:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in list(stage.reasons.items())[:_REASONS_SHOWN])
        funnel.add_row(stage.name, f"{stage.entered:,}", f"{stage.rejected:,}", reasons)
    out.print(funnel)
    first = manifest.stages[0]
    print(
        f"\nKept {kept(manifest.stages):,} of {first.entered:,} {first.unit} in version {manifest.version}; "
        f"measured {manifest.work.measured:,}."
    )
    print(f"Report: {output}/{manifest.report}")
