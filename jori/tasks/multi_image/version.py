"""From a multi-image run's input to its version's id, and from its rows to its manifest."""

from collections.abc import Sequence
from functools import partial

from jori.infra.models.hosting import check_installed
from jori.infra.models.roles import identities
from jori.schemas.manifest import Estimate, Manifest
from jori.schemas.multi_image import MultiImageSettings
from jori.schemas.multi_image_tables import TABLES
from jori.tasks.asking import check_servers_for_new_input, scaled, usage
from jori.tasks.images.survey import Survey
from jori.tasks.multi_image.guessers import warnings_about
from jori.tasks.multi_image.measure import RECIPE
from jori.tasks.multi_image.replacements import gather_pool
from jori.tasks.multi_image.report import summarise_signals, write_report
from jori.tasks.multi_image.setup import Setup, set_up
from jori.tasks.multi_image.verifier import verify_and_write
from jori.tasks.multi_image.write import write_group
from jori.tasks.pieces import Piece, join_pieces, mixed_funnel, places
from jori.tasks.publish import new_manifest, seal, version_id
from jori.tasks.row_groups import RowGroup
from jori.tasks.rules import Rule
from jori.tasks.run import Run
from jori.tasks.shards import Measured, peek_at_source

_STAGES = {"read": "rows", "images": "rows", "twin": "twins"}


def all_rules(settings: MultiImageSettings) -> list[Rule]:
    """No threshold decides anything in this flow."""
    return []


def check_input(run: Run[MultiImageSettings]) -> None:
    roles = set_up(run.settings).roles
    check_installed(roles)
    peek_at_source(run, RECIPE, even_unchanged=False)
    check_servers_for_new_input(run, roles)


def twins_version(run: Run[MultiImageSettings], setup: Setup, survey: Survey) -> str:
    verifier = (identities(setup.roles), run.settings.models.attempts, setup.prompts) if setup.roles else None
    return version_id(run, survey.digest, verifier)


def write_twins(run: Run[MultiImageSettings], setup: Setup, version: str, groups: Sequence[RowGroup]) -> Piece:
    pool, own = gather_pool(run, groups), places(run, version, [group.name for group in groups])
    if setup.roles:
        pieces = verify_and_write(run, setup, pool, list(zip(groups, own, strict=True)))
    else:
        pieces = run.runner.map("twins", partial(write_group, setup, pool), groups, own)
    return join_pieces(run.output, version, pieces, TABLES)


def seal_twins(
    run: Run[MultiImageSettings], setup: Setup, version: str, measured: Measured, survey: Survey, written: Piece
) -> Manifest:
    summary = summarise_signals(run.runner, run.output, written.tables["signals"])
    run.warnings += warnings_about(summary.tallies["hits"])
    stages = mixed_funnel(_STAGES | ({"verify": "twins"} if setup.roles else {}), written.reasons)
    manifest = new_manifest(run, version, stages, written.tables)
    manifest.usage = usage(written.bill, setup.roles)
    if run.settings.limit and setup.roles:
        whole = sum(shard.rows for shard in measured.shards)
        scaled_usage = [scaled(one, whole / stages[0].entered) for one in manifest.usage]
        manifest.estimate = Estimate(records=whole, usage=scaled_usage)
    write_report(run.runner, run.output, manifest, summary)
    return seal(run, manifest, cut_short=measured.cut_short, shards=survey.shards, files=written.files)
