"""From a gui run's input to its version's id, and from its tables to its manifest."""

from collections.abc import Mapping, Sequence

from jori.infra.errors import UserError
from jori.infra.models.roles import identities
from jori.schemas.gui import GuiSettings
from jori.schemas.manifest import Manifest
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.rules import funnel
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured
from jori.tasks.engine.tables import Written
from jori.tasks.recipes.gui.screens import Partition
from jori.tasks.recipes.gui.setup import Setup

_SUSPICIOUS_SHARE = 0.1
_SUSPECTS = {
    "missing": "dataset.image_root",
    "off_screen": "dataset.space and dataset.box",
    "unverified": "the verifiers' profiles",
    "too_long": "the context length of the verifiers' servers",
}


def version_of(
    run: Run[GuiSettings], setup: Setup, predictions: Mapping[str, Source], partitions: Sequence[Partition]
) -> str:
    files = {name: (source.stamps, getattr(run.settings.models, name).name) for name, source in predictions.items()}
    models = identities(setup.roles), setup.profiles, run.settings.models.retry_key, files
    return run.recipe.version_id(run, models, setup.prompts, str(sum(partition.digest for partition in partitions)))


def seal_samples(run: Run[GuiSettings], version: str, measured: Measured, written: Written) -> Manifest:
    stages = funnel(run.recipe.stages, written.reasons)
    for stage in stages:
        for reason, count in stage.reasons.items():
            if reason in _SUSPECTS and count > _SUSPICIOUS_SHARE * stages[0].entered:
                run.warnings.append(f"{count:,} samples were rejected as {reason}. Check {_SUSPECTS[reason]}.")
    if stages[0].rejected == stages[0].entered:
        raise UserError(f"No row of {run.source.given} can be read: {', '.join(stages[0].reasons)}.")
    return run.recipe.seal(run, version, written, measured)
