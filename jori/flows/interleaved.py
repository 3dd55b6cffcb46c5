"""Filter, deduplicate and mask interleaved image-text documents."""

from jori.flows.skeleton import committing, step
from jori.infra import versions
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.publish import seal_version, version_id
from jori.tasks.engine.run import Run
from jori.tasks.recipes.interleaved.images import look_at_images
from jori.tasks.recipes.interleaved.judge import judge
from jori.tasks.recipes.interleaved.measure import measure_documents
from jori.tasks.recipes.interleaved.rules import STAGES, all_rules
from jori.tasks.recipes.interleaved.write import write_documents


@committing
def make_version(run: Run[InterleavedSettings]) -> Manifest:
    measured = step(measure_documents, run)
    images = step(look_at_images, run, measured)
    version = version_id(run, images.digest)
    made = versions.finished(run.output, version)
    # Only writing can bring back an embedded image that has gone from OUTPUT.
    if made and not images.embedded:
        return made
    judged = step(judge, run.runner, run.output, run.scratch, images.shards, run.settings)
    written = step(write_documents, run, version, measured, judged)
    rules = all_rules(run.settings)
    return made or step(seal_version, run, version, measured, written, STAGES, "documents", rules)
