"""Starts an evaluation, whose `benchmarks` setting may take the place of --source."""

from jori.cli import launch as usual
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import Manifest


def launch(flow: str, source: str | None, output: str, settings: EvaluateSettings) -> Manifest:
    return usual.launch(flow, source or next((one.source for one in settings.benchmarks), None), output, settings)
