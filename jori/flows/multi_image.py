from prefect import flow

from jori.flows.skeleton import announce, curation, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.multi_image.images import look_at_images, store_embedded
from jori.tasks.multi_image.measure import read_records
from jori.tasks.multi_image.setup import set_up
from jori.tasks.multi_image.version import seal_twins, twins_version, write_twins
from jori.tasks.publish import commit
from jori.tasks.readers.tables import find_tables
from jori.tasks.run import Run


@flow(name="multi-image", persist_result=False)
def multi_image(source: str, output: str, settings: MultiImageSettings) -> Manifest:
    """Give answerable questions about images unanswerable twins."""
    with curation("multi-image", source, output, settings, find_tables) as run:
        return announce(run.output, make_version(run))


def make_version(run: Run[MultiImageSettings]) -> Manifest:
    setup = set_up(run.settings)
    measured = step(read_records, run)
    survey, groups = step(look_at_images, run, measured)
    if survey.embedded:
        step(store_embedded, run, measured, groups)
    version = twins_version(run, setup, survey)
    manifest = versions.finished(run.output, version)
    if manifest is None:
        written = step(write_twins, run, setup, version, groups)
        manifest = step(seal_twins, run, setup, version, measured, survey, written)
    return step(commit, run, manifest)
