"""What other thresholds would keep, from stored signals alone."""

import tempfile
from collections import Counter
from typing import NamedTuple

import pyarrow.compute as pc

from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.hashing import code_version
from jori.infra.runner import InProcess
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.manifest import Manifest, Stage
from jori.tasks.images.survey import with_stored_looks
from jori.tasks.interleaved.judge import judge
from jori.tasks.interleaved.measure import measuring
from jori.tasks.interleaved.rules import STAGES
from jori.tasks.ledger import Reasons, count_reasons, final_table, funnel


class Forecast(NamedTuple):
    stages: list[Stage]
    unknown: list[str]  # empty where the counts are exact


def forecast(output: str, manifest: Manifest, settings: InterleavedSettings) -> Forecast:
    _check_signals_apply(InterleavedSettings.model_validate(manifest.settings), settings)
    lineage = versions.read_lineage(output, manifest.version)
    gone = UserError(f"{output} has no stored signals from this release of jori. Run the flow once more, then tune.")
    if lineage is None or lineage.code != code_version():
        raise gone

    reasons: Reasons = Counter()
    unopened = kept_unopened = 0
    with tempfile.TemporaryDirectory(prefix="jori") as scratch:
        try:
            groups = judge(InProcess(), output, scratch, with_stored_looks(output, lineage.shards), settings)
        except FileNotFoundError:
            raise gone from None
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


def _check_signals_apply(before: InterleavedSettings, after: InterleavedSettings) -> None:
    def depends_on(settings: InterleavedSettings) -> dict[str, object]:
        finding = settings.images.model_dump(include={"root", "download", "download_max_mb", "allow_private_hosts"})
        return {"preset": settings.preset, **measuring(settings)._asdict(), **finding}

    for (name, old), new in zip(depends_on(before).items(), depends_on(after).values(), strict=True):
        if old != new:
            raise UserError(
                f"Stored signals cannot tell what another {name} would keep: it changes what is measured, not a "
                "threshold. Use `jori run`."
            )
