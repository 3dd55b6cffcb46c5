"""Turn photos into hard visual problems, long reasoning traces and preference pairs."""

from jori.flows.skeleton import committing, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.engine.row_groups import group_rows
from jori.tasks.engine.run import Run
from jori.tasks.recipes.reasoning.reading import read_photos
from jori.tasks.recipes.reasoning.setup import set_up
from jori.tasks.recipes.reasoning.streaming import find_photos, study_photos
from jori.tasks.recipes.reasoning.version import seal_traces, version_of

_ROWS_A_TASK = 10_000


@committing
def make_version(run: Run[ReasoningSettings]) -> Manifest:
    setup = set_up(run.settings)
    measured = step(read_photos, run)
    batches = step(find_photos, run, setup, step(group_rows, run, measured, _ROWS_A_TASK))
    version = version_of(run, setup, batches)
    if made := versions.finished(run.output, version):
        return made
    written = step(study_photos, run, setup, version, batches)
    return step(seal_traces, run, setup, version, measured, written)
