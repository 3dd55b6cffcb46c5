"""From a reasoning run's input to its version's id, and from its tables to its manifest."""

from collections.abc import Sequence

from jori.schemas.manifest import Manifest
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.engine.models import estimate_by_rows, usage
from jori.tasks.engine.pieces import Piece, mixed_funnel, seal_pieces
from jori.tasks.engine.publish import new_manifest, version_id
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured
from jori.tasks.recipes.reasoning.report import write_report
from jori.tasks.recipes.reasoning.rules import STAGES, all_rules
from jori.tasks.recipes.reasoning.setup import Setup
from jori.tasks.recipes.reasoning.streaming import Batch


def version_of(run: Run[ReasoningSettings], setup: Setup, batches: Sequence[Batch]) -> str:
    return version_id(run, setup.depends_on, str(sum(batch.digest for batch in batches)))


def seal_traces(
    run: Run[ReasoningSettings], setup: Setup, version: str, measured: Measured, written: Piece
) -> Manifest:
    manifest = new_manifest(run, version, mixed_funnel(STAGES, written.reasons), written.tables)
    manifest.usage = usage(written.bill, setup.roles)
    if run.settings.limit:
        manifest.estimate = estimate_by_rows(manifest, measured.shards, measure=run.settings.measures.images)
    write_report(run.runner, run.output, manifest, all_rules(run.settings))
    return seal_pieces(run, manifest, measured, written)
