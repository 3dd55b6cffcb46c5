"""From a gui run's input to its version's id, and from its tables to its manifest."""

from collections.abc import Sequence

from jori.infra.errors import UserError
from jori.infra.models.roles import identities
from jori.schemas.gui import GuiSettings
from jori.schemas.manifest import Estimate, Manifest
from jori.tasks.asking import check_servers_for_new_input, scaled, usage
from jori.tasks.gui.predictions import find_predictions
from jori.tasks.gui.reading import reading_recipe
from jori.tasks.gui.report import write_report
from jori.tasks.gui.screens import Partition
from jori.tasks.gui.setup import Setup, set_up
from jori.tasks.gui.verdicts import STAGES, all_rules
from jori.tasks.ledger import funnel
from jori.tasks.pieces import Piece, seal_pieces
from jori.tasks.publish import new_manifest, version_id
from jori.tasks.run import Run
from jori.tasks.shards import Measured, measure_source, peek_at_source

_SUSPICIOUS_SHARE = 0.1
_SUSPECTS = {
    "missing": "dataset.image_root",
    "off_screen": "dataset.space and dataset.box",
    "unverified": "the verifiers' profiles",
    "too_long": "the context length of the verifiers' servers; another models.attempts then has them asked again",
}


def check_input(run: Run[GuiSettings]) -> None:
    setup = set_up(run.settings)
    find_predictions(run, setup)
    peek_at_source(run, reading_recipe(run), even_unchanged=True)
    check_servers_for_new_input(run, setup.roles)


def read_samples(run: Run[GuiSettings]) -> Measured:
    return measure_source(run, reading_recipe(run))


def samples_version(run: Run[GuiSettings], setup: Setup, partitions: Sequence[Partition]) -> str:
    files = {
        name: (source.stamps, getattr(run.settings.models, name).name)
        for name, source in find_predictions(run, setup).items()
    }
    models = identities(setup.roles), setup.profiles, run.settings.models.attempts, files
    return version_id(run, models, setup.prompts, str(sum(partition.digest for partition in partitions)))


def seal_samples(run: Run[GuiSettings], setup: Setup, version: str, measured: Measured, written: Piece) -> Manifest:
    stages = funnel(STAGES, "samples", written.reasons["samples"])
    for stage in stages:
        for reason, count in stage.reasons.items():
            if reason in _SUSPECTS and count > _SUSPICIOUS_SHARE * stages[0].entered:
                run.warnings.append(f"{count:,} samples were rejected as {reason}. Check {_SUSPECTS[reason]}.")
    if stages[0].rejected == stages[0].entered:
        raise UserError(f"No row of {run.source.given} can be read: {', '.join(stages[0].reasons)}.")
    manifest = new_manifest(run, version, stages, written.tables)
    manifest.usage = usage(written.bill, setup.roles)
    if run.settings.limit:
        whole = sum(shard.rows for shard in measured.shards)
        manifest.estimate = Estimate(
            records=whole, usage=[scaled(one, whole / manifest.stages[0].entered) for one in manifest.usage]
        )
    write_report(run.runner, run.output, manifest, all_rules(run.settings))
    return seal_pieces(run, manifest, measured, written)
