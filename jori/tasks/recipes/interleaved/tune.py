"""What other thresholds would keep, from stored signals alone."""

import tempfile
from collections import Counter

import pyarrow.compute as pc

from jori.infra.runner import InProcess
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.images import with_stored_entries
from jori.tasks.engine.ledger import Reasons, count_reasons, final_table, funnel
from jori.tasks.engine.tune import Forecast, refuse_changes, stored_lineage
from jori.tasks.recipes.interleaved.judge import judge
from jori.tasks.recipes.interleaved.measure import measuring
from jori.tasks.recipes.interleaved.rules import STAGES


def forecast(output: str, manifest: Manifest, settings: InterleavedSettings) -> Forecast:
    refuse_changes(_depends_on(InterleavedSettings.model_validate(manifest.settings)), _depends_on(settings))
    reasons: Reasons = Counter()
    unopened = kept_unopened = 0
    with stored_lineage(output, manifest) as lineage, tempfile.TemporaryDirectory(prefix="jori") as scratch:
        groups = judge(InProcess(), output, scratch, with_stored_entries(output, lineage.shards), settings)
        for table in map(final_table, groups):
            reasons += count_reasons(table)
            stages = table["stage"].filter(table["usable_images"].is_null())
            kept_unopened += stages.null_count
            unopened += stages.null_count + len(stages.filter(pc.equal(stages, "dedup")))

    unknown = []
    if unopened and settings.images.min_images:
        unknown.append(
            f"{unopened:,} documents now pass on text, but their images have never been opened, so it is unknown "
            f"whether they pass the images stage. They are counted as passing; {kept_unopened:,} of them as kept."
        )
    return Forecast(funnel(STAGES, "documents", reasons), unknown)


def _depends_on(settings: InterleavedSettings) -> dict[str, object]:
    finding = settings.images.model_dump(include={"root", "download", "download_max_mb", "allow_private_hosts"})
    return {"preset": settings.preset, **measuring(settings)._asdict(), **finding}
