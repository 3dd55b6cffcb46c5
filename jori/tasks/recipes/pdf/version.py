"""From a run's input to its version's id, and from its tables to its manifest."""

from functools import partial
from pathlib import Path
from typing import Any

from jori.infra.models.roles import identities
from jori.schemas.manifest import Estimate, Manifest, Usage
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import Written
from jori.tasks.engine.usage import estimate
from jori.tasks.recipes.pdf.exclusion import page_digests
from jori.tasks.recipes.pdf.reading import sampled
from jori.tasks.recipes.pdf.setup import Setup
from jori.tasks.recipes.pdf.staging import count_pages

_DOCUMENTS_TO_COUNT = 500
_FONT_FOLDERS = ("/usr/share/fonts", "/usr/local/share/fonts")  # where PDFium looks for those that a PDF lacks


def version_of(run: Run, setup: Setup, *other_inputs: Any) -> str:
    models = identities(setup.roles), setup.settings.models.retry_key
    fonts = sorted(str(path) for folder in _FONT_FOLDERS for path in Path(folder).rglob("*"))
    return run.recipe.version_id(run, models, setup.prompts, page_digests(setup.benchmarks), fonts, *other_inputs)


def seal_documents(run: Run, setup: Setup, version: str, written: Written, **fields: Any) -> Manifest:
    if lacking := written.reasons["pages"]["pages", "missing_font"]:
        run.warnings.append(
            f"{lacking:,} page(s) use a font that neither their PDF nor this machine has. "
            "Install one that covers their script, such as fonts-noto-cjk, and run again."
        )
    return run.recipe.seal(run, version, written, **fields)


def estimate_by_pages(run: Run, used: list[Usage]) -> Estimate:
    """Most of the work goes by pages, which are counted in a larger sample than was tried."""
    parts, limit = run.source.parts, run.settings.limit
    counted = sampled(parts, max(_DOCUMENTS_TO_COUNT, limit))
    counts = run.runner.map("count pages", partial(count_pages, run.settings), counted)
    pages = {part.name: count for part, count in zip(counted, counts, strict=True)}
    tried = [pages[part.name] for part in sampled(parts, limit)]
    to_whole = len(parts) / len(counted)
    by_documents = to_whole * sum(map(bool, counts)) / max(sum(map(bool, tried)), 1)
    by_pages = to_whole * sum(counts) / max(sum(tried), 1)

    def factor(one: Usage) -> float:
        if one.purpose == "label":  # a scorer takes over
            return min(by_pages, max(run.settings.edu.samples / one.calls, 1))
        return (
            by_documents
            if one.purpose == "metadata" or (run.flow == "benchmark" and one.role != "reader")
            else by_pages
        )

    return estimate(len(parts), used, factor)
