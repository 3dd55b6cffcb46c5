from prefect import flow

from jori.flows.skeleton import announce, curation, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.publish import commit
from jori.tasks.reasoning.setup import set_up
from jori.tasks.reasoning.sources import find_photo_files
from jori.tasks.reasoning.streaming import find_photos, study_photos
from jori.tasks.reasoning.version import photos_version, read_photos, seal_traces
from jori.tasks.row_groups import group_rows
from jori.tasks.run import Run

_ROWS_A_TASK = 10_000


@flow(name="reasoning", persist_result=False)
def reasoning(source: str, output: str, settings: ReasoningSettings) -> Manifest:
    """Turn photos into hard visual problems, long reasoning traces and preference pairs."""
    with curation("reasoning", source, output, settings, find_photo_files) as run:
        return announce(run.output, make_version(run))


def make_version(run: Run[ReasoningSettings]) -> Manifest:
    setup = set_up(run.settings)
    measured = step(read_photos, run)
    batches = step(find_photos, run, setup, step(group_rows, run, measured, _ROWS_A_TASK))
    version = photos_version(run, setup, batches)
    manifest = versions.finished(run.output, version)
    if manifest is None:
        written = step(study_photos, run, setup, version, batches)
        manifest = step(seal_traces, run, setup, version, measured, written)
    return step(commit, run, manifest)
