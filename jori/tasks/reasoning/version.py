"""From a reasoning run's input to its version's id, and from its tables to its manifest."""

from collections.abc import Sequence

from jori.infra.models.hosting import check_torch
from jori.schemas.manifest import Estimate, Manifest, Usage
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.asking import check_servers_for_new_input, scaled, usage
from jori.tasks.pieces import Piece, mixed_funnel, seal_pieces
from jori.tasks.publish import new_manifest, version_id
from jori.tasks.reasoning.reading import reading_recipe
from jori.tasks.reasoning.report import write_report
from jori.tasks.reasoning.setup import STAGES, Setup, all_rules, set_up
from jori.tasks.reasoning.streaming import Batch
from jori.tasks.run import Run
from jori.tasks.shards import Measured, measure_source, peek_at_source


def check_input(run: Run[ReasoningSettings]) -> None:
    setup = set_up(run.settings)
    if run.settings.dedup.max_similarity is not None or run.settings.measures.images:
        check_torch("The embedder")
    peek_at_source(run, reading_recipe(run), even_unchanged=True)
    check_servers_for_new_input(run, setup.roles)


def warm_up() -> None:
    """A worker that is handed this has imported all that it will need."""


def read_photos(run: Run[ReasoningSettings]) -> Measured:
    return measure_source(run, reading_recipe(run))


def photos_version(run: Run[ReasoningSettings], setup: Setup, batches: Sequence[Batch]) -> str:
    return version_id(run, setup.depends_on, str(sum(batch.digest for batch in batches)))


def seal_traces(
    run: Run[ReasoningSettings], setup: Setup, version: str, measured: Measured, written: Piece
) -> Manifest:
    manifest = new_manifest(run, version, mixed_funnel(STAGES, written.reasons), written.tables)
    manifest.usage = usage(written.bill, setup.roles)
    if run.settings.limit:
        whole, tried, sample = (
            sum(shard.rows for shard in measured.shards),
            manifest.stages[0].entered,
            run.settings.measures.images,
        )

        def factor(one: Usage) -> float:
            return min(whole, sample) / min(tried, sample) if one.purpose == "measure" else whole / tried

        manifest.estimate = Estimate(records=whole, usage=[scaled(one, factor(one)) for one in manifest.usage])
    write_report(run.runner, run.output, manifest, all_rules(run.settings))
    return seal_pieces(run, manifest, measured, written)
