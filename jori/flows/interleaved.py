from prefect import flow

from jori.flows.skeleton import curation, finish, step
from jori.infra import versions
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.manifest import Manifest
from jori.tasks.interleaved.images import look_at_images
from jori.tasks.interleaved.judge import judge
from jori.tasks.interleaved.measure import measure_documents
from jori.tasks.interleaved.rules import STAGES, all_rules
from jori.tasks.interleaved.write import write_documents
from jori.tasks.publish import seal_version, version_id


@flow(name="interleaved", persist_result=False)
def interleaved(source: str, output: str, settings: InterleavedSettings) -> Manifest:
    """Filter, deduplicate and mask interleaved image-text documents."""
    with curation("interleaved", source, output, settings) as run:
        measured = step(measure_documents, run)
        images = step(look_at_images, run, measured)
        version = version_id(run, images.digest)
        manifest = versions.finished(run.output, version)
        if manifest is None:
            judged = step(judge, run.runner, run.output, run.scratch, images.shards, settings)
            written = step(write_documents, run, version, measured, judged)
            manifest = step(seal_version, run, version, measured, written, STAGES, "documents", all_rules(settings))
        return finish(run, manifest)
