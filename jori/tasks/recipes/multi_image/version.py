"""From a multi-image run's input to its version's id, and from its rows to its manifest."""

from jori.infra.models.roles import identities
from jori.schemas.manifest import Manifest
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.engine.images import Survey
from jori.tasks.engine.models import estimate_by_rows, usage
from jori.tasks.engine.pieces import Piece, mixed_funnel
from jori.tasks.engine.publish import new_manifest, seal, version_id
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured
from jori.tasks.recipes.multi_image.guessers import warnings_about
from jori.tasks.recipes.multi_image.report import summarise_signals, write_report
from jori.tasks.recipes.multi_image.rules import STAGES
from jori.tasks.recipes.multi_image.setup import Setup


def version_of(run: Run[MultiImageSettings], setup: Setup, survey: Survey) -> str:
    verifier = (identities(setup.roles), run.settings.models.retry_key, setup.prompts) if setup.roles else None
    return version_id(run, survey.digest, verifier)


def seal_twins(
    run: Run[MultiImageSettings], setup: Setup, version: str, measured: Measured, survey: Survey, written: Piece
) -> Manifest:
    summary = summarise_signals(run.runner, run.output, written.tables["signals"])
    run.warnings += warnings_about(summary.tallies["hits"])
    stages = mixed_funnel(STAGES | ({"verify": "twins"} if setup.roles else {}), written.reasons)
    manifest = new_manifest(run, version, stages, written.tables)
    manifest.usage = usage(written.bill, setup.roles)
    if run.settings.limit and setup.roles:
        manifest.estimate = estimate_by_rows(manifest, measured.shards)
    write_report(run.runner, run.output, manifest, summary)
    return seal(run, manifest, cut_short=measured.cut_short, shards=survey.shards, files=written.files)
