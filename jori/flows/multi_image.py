"""Give answerable questions about images unanswerable twins."""

from jori.flows.skeleton import committing, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.engine.run import Run
from jori.tasks.recipes.multi_image.images import look_at_images, store_embedded
from jori.tasks.recipes.multi_image.reading import read_records
from jori.tasks.recipes.multi_image.setup import set_up
from jori.tasks.recipes.multi_image.twinning import write_twins
from jori.tasks.recipes.multi_image.version import seal_twins, version_of


@committing
def make_version(run: Run[MultiImageSettings]) -> Manifest:
    setup = set_up(run.settings)
    measured = step(read_records, run)
    survey, groups = step(look_at_images, run, measured)
    if survey.embedded:
        step(store_embedded, run, measured, groups)
    version = version_of(run, setup, survey)
    if made := versions.finished(run.output, version):
        return made
    written = step(write_twins, run, setup, version, groups)
    return step(seal_twins, run, setup, version, measured, survey, written)
