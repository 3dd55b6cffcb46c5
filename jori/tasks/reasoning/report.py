"""The report of the reasoning flow, from a version's tables alone."""

from collections.abc import Sequence

from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.report.render import render_report
from jori.tasks.report.summary import Survey, summarise
from jori.tasks.rules import Rule


def write_report(runner: Runner, output: str, manifest: Manifest, rules: Sequence[Rule]) -> None:
    summary = summarise(runner, output, manifest.tables["signals"], (), Survey(lambda _: None))
    render_report(output, manifest, (), summary, "base.html.jinja", anchors={})
