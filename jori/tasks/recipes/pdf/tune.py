"""What other thresholds would keep in the pdf and benchmark flows, from stored Markdown, scores and verdicts."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jori.infra import cache
from jori.infra.dotted import dotted
from jori.infra.models.roles import identities
from jori.infra.runner import InProcess
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import DocumentSettings
from jori.tasks.engine.lookup import read_rows
from jori.tasks.engine.tune import Forecast, refuse_changes
from jori.tasks.recipes.pdf import staging
from jori.tasks.recipes.pdf.exclusion import benchmark_pages
from jori.tasks.recipes.pdf.judge import judge, judged_documents
from jori.tasks.recipes.pdf.records import Document
from jori.tasks.recipes.pdf.replay import Replay, Stored
from jori.tasks.recipes.pdf.setup import roles_of

_THRESHOLDS = {
    "markdown": {"max_unread_share"},
    "dedup": True,
    "exclude": True,
    "edu": {"min_score"},
    "questions": {"min_confidence"},
}


def decide_again(settings: DocumentSettings, forecast: Forecast) -> None:
    output, manifest, before = forecast.output, forecast.manifest, forecast.before
    refuse_changes(_depends_on(before), _depends_on(settings))
    replay = Replay(output, manifest, before, settings)
    with forecast.lineage() as lineage:
        for document, stored in _judged_again(output, manifest, lineage, settings):
            replay.add(document, stored)
    forecast.reasons, forecast.unknown = replay.reasons, replay.unknown()


def _depends_on(settings: DocumentSettings) -> dict[str, object]:
    free: dict[str, Any] = settings.OPERATIONAL | {"shard_mb": True, "signals": True} | _THRESHOLDS
    models = {f"{role} model": identity for role, identity in identities(roles_of(settings)).items()}
    return dotted(settings.model_dump(exclude=free)) | models | {"models.attempts": settings.models.attempts}


def _judged_again(
    output: str, manifest: Manifest, lineage: Lineage, settings: DocumentSettings
) -> Iterator[tuple[Document, list[Stored]]]:
    """Each document with its new verdict, and its rows in the version's signals, its own first."""
    paths = [f"{output}/{name}" for name in manifest.tables["signals"].files]
    ids = [row["id"] for path in paths for row in read_rows(path, ["id", "unit"]) if row["unit"] == "documents"]
    # The lineage lists documents in the order of the tables, and the same entries make the same groups.
    finished = cache.finished(output, staging.STEP)
    keys = [cache.key_of(name) for name in lineage.entries if name.startswith(f"cache/{staging.STEP}/")]
    if gone := set(keys) - finished.keys():
        raise FileNotFoundError(min(gone))
    entries = {id: finished[key] for id, key in zip(ids, keys, strict=True)}
    benchmarks = benchmark_pages(settings.exclude)
    with tempfile.TemporaryDirectory(prefix="jori") as scratch:
        for path, group in zip(paths, judge(InProcess(), output, scratch, entries, settings, benchmarks), strict=True):
            stored = defaultdict(list)
            for row in read_rows(path, ["document", *Stored.model_fields]):
                stored[row["document"]].append(Stored.model_validate(row))
            for document in judged_documents(output, group):
                yield document, stored[document.id]
