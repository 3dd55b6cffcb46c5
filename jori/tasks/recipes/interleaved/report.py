"""The report of the interleaved flow."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.data.pii.record import DEFAULT_TOKENS
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.engine.report import images
from jori.tasks.engine.report.fetch import duplicate_pairs
from jori.tasks.engine.report.images import make_thumbnails
from jori.tasks.engine.report.page import nearest_rows, render_report
from jori.tasks.engine.report.summary import Picture, Stretch, Summary, Survey, summarise
from jori.tasks.engine.rules import Rule
from jori.tasks.recipes.interleaved.report_examples import fetch_contents

_SAMPLE = 6


class ImageProblem(NamedTuple):
    name: str
    images: int
    setting: str | None
    dropped: list[Picture]
    spared: list[Picture]


def write_report(runner: Runner, output: str, manifest: Manifest, rules: Sequence[Rule]) -> None:
    summary = summarise(runner, output, manifest.tables["signals"], rules, Survey(_look, ("images",)))
    problems, sample = _image_problems(summary), summary.shown("sample")
    pairs = duplicate_pairs(runner, output, manifest, summary)
    cards = [row for pair in pairs for row in pair] + nearest_rows(manifest, rules, summary)
    contents = fetch_contents(runner, output, manifest, [*sample, *cards])
    pictures = [
        *([picture] for problem in problems for picture in problem.dropped + problem.spared),
        *([block for block in contents[row.id].blocks if isinstance(block, Picture)] for row in sample),
        *(row.pictures for row in cards),
    ]
    render_report(
        output,
        manifest.model_copy(update={"source": mask_reference(manifest.source, DEFAULT_TOKENS)}),
        rules,
        summary,
        Path(__file__).with_name("report.html.jinja"),
        pairs=pairs,
        images_seen=summary.tallies["image_problems"].total(),
        problems=problems,
        sample=sample,
        contents=contents,
        thumbnails=make_thumbnails(runner, output, pictures),
    )


def _look(stretch: Stretch) -> None:
    counts, shortlists = images.summarise_images(stretch.table["images"].combine_chunks(), stretch.places)
    stretch.summary.tallies["image_problems"] = counts
    for key, candidates in shortlists.items():
        stretch.summary.shortlists[key] = (images.SHOWN, candidates)
    stretch.choose(("sample", ""), _SAMPLE, stretch.where("stage", None), scores=stretch.luck)


def _image_problems(summary: Summary) -> list[ImageProblem]:
    commonest = sorted((-count, name) for name, count in summary.tallies["image_problems"].items() if name)
    return [
        ImageProblem(
            name, -negated, images.SETTINGS.get(name), summary.shown("dropped", name), summary.shown("spared", name)
        )
        for negated, name in commonest
    ]
