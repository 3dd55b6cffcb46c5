"""report.html."""

from collections.abc import Sequence
from html import escape

from jori.infra import storage
from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.rules import Rule


def write_report(runner: Runner, output: str, manifest: Manifest, rules: Sequence[Rule]) -> None:
    rows = "".join(f"<tr><td>{escape(s.name)}<td>{s.entered}<td>{s.rejected}" for s in manifest.stages)
    page = f"<!doctype html><meta charset=utf-8><title>jori</title><table><tr><th>stage<th>in<th>rejected{rows}</table>"
    storage.write(f"{output}/{manifest.report}", page.encode())
