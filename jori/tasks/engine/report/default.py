"""The report of a recipe that has none of its own: thresholds, duplicates, unreadable rows, images and a sample."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jori.infra.runner import Runner, by_turns
from jori.schemas.manifest import Manifest
from jori.tasks.data.pii.record import DEFAULT_TOKENS, mask_record
from jori.tasks.engine.report import images
from jori.tasks.engine.report.causes import SHOWN_CHARS, find_causes
from jori.tasks.engine.report.fetch import duplicate_pairs, fetch_rows, shortened, without_middle
from jori.tasks.engine.report.images import make_thumbnails
from jori.tasks.engine.report.page import TEMPLATES, Report, nearest_rows, signals_of
from jori.tasks.engine.report.summary import Picture, Row, SignalsBatch, Summary, SummarySpec, summarise
from jori.tasks.engine.rules import PLUGIN_STAGE, REWRITE_STAGE, Rule
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import messages_of_row

_BLOCK_CHARS, _BLOCKS = 1000, 12
_COLUMNS = (
    "id",
    "excerpt",
    "messages",
    "chosen",
    "texts",
    "images",
    "image_info.list.element.width",
    "image_info.list.element.height",
)


class Content(NamedTuple):
    excerpt: str
    blocks: list[str | Picture]  # how a kept document opens
    more_blocks: int


def fetch_contents(runner: Runner, output: str, manifest: Manifest, rows: Iterable[Row]) -> dict[str, Content]:
    wanted = [("rejected" if row.stage else "kept", row.file, row.id) for row in rows]
    return fetch_rows(runner, output, manifest, wanted, _COLUMNS, _content)


def _content(row: dict[str, Any]) -> Content:
    if "messages" in row:
        turns = [f"{message['role']}: {message['content']}" for message in messages_of_row(row)]
        shown: list[str | Picture] = [without_middle(turn, _BLOCK_CHARS) for turn in turns[:_BLOCKS]]
        masked = b"\n\n".join(mask_record(turns, None, DEFAULT_TOKENS)[0]).decode()
        return Content(without_middle(masked, SHOWN_CHARS), shown, len(turns) - len(shown))
    if "texts" not in row:
        return Content(row.get("excerpt") or "", [], 0)
    places = list(zip(row["texts"], row["images"], row["image_info"], strict=True))
    blocks = [
        Picture(None, image, info["width"], info["height"], None) if image else shortened(text, _BLOCK_CHARS)
        for text, image, info in places[:_BLOCKS]
    ]
    excerpt = shortened("\n\n".join(filter(None, row["texts"])), SHOWN_CHARS)
    return Content(excerpt, blocks, len(places) - len(blocks))


_SAMPLE, _PER_REASON = 6, 3
_PROCESSING = ("process", REWRITE_STAGE)  # a recipe has at most one of these stages


class ImageProblem(NamedTuple):
    name: str
    images: int
    setting: str | None
    dropped: list[Picture]
    spared: list[Picture]


def default_report(run: Run, manifest: Manifest) -> Report:
    runner, output, rules = run.runner, run.output, run.recipe.rules()
    summary = summarise(runner, output, manifest.tables["signals"], rules, SummarySpec(_collect, ("images",)))
    problems, sample = _image_problems(summary), summary.shown("sample")
    pairs = duplicate_pairs(runner, output, manifest, summary)
    cards = [row for pair in pairs for row in pair] + nearest_rows(manifest, rules, summary)
    process = next((stage.reasons for stage in manifest.stages if stage.name in _PROCESSING), {})
    failures = {reason: summary.shown("failed", reason) for reason in process}
    cards += [row for rows in failures.values() for row in rows]
    decided = [
        [row for row in threshold.breaks if row.reason == threshold.rule.reason]
        for signal in signals_of(manifest, rules, summary)
        for threshold in signal.thresholds
    ]
    contents = fetch_contents(runner, output, manifest, [*sample, *cards])
    pictures = [
        *([picture] for problem in problems for picture in problem.dropped + problem.spared),
        *([block for block in contents[row.id].blocks if isinstance(block, Picture)] or row.pictures for row in sample),
        *(row.pictures for row in cards),
    ]
    values = {
        "pairs": pairs,
        "failures": failures,
        "failure_counts": process,
        "images_seen": summary.tallies["image_problems"].total(),
        "problems": problems,
        "sample": sample,
        "contents": contents,
        "causes": find_causes(run, manifest, by_turns([*decided, [pair[0] for pair in pairs], *failures.values()])),
        "thumbnails": make_thumbnails(runner, output, pictures),
    }
    return Report(TEMPLATES / "default.html.jinja", summary, values)


def plugin_values(run: Run, manifest: Manifest, rules: Sequence[Rule]) -> dict[str, Any]:
    """For the section on plugin signals, which any recipe's report may get."""
    spec = SummarySpec(_collect_failures, ("images",))
    summary = summarise(run.runner, run.output, manifest.tables["signals"], rules, spec)
    bounded = {rule.reason for rule in rules}
    reasons = next(stage.reasons for stage in manifest.stages if stage.name == PLUGIN_STAGE)
    failures = {reason: summary.shown("failed", reason) for reason in reasons.keys() - bounded}
    cards = nearest_rows(manifest, rules, summary) + [row for rows in failures.values() for row in rows]
    return {
        "signals": signals_of(manifest, rules, summary),
        "failures": failures,
        "contents": fetch_contents(run.runner, run.output, manifest, cards),
        "thumbnails": make_thumbnails(run.runner, run.output, [row.pictures for row in cards]),
    }


def _collect_failures(batch: SignalsBatch) -> None:
    batch.choose_by_reason("failed", _PER_REASON, PLUGIN_STAGE)


def _collect(batch: SignalsBatch) -> None:
    counts, shortlists = images.summarise_images(batch.table["images"].combine_chunks(), batch.places)
    batch.summary.tallies["image_problems"] = counts
    for key, candidates in shortlists.items():
        batch.summary.shortlists[key] = (images.SHOWN, candidates)
    for stage in _PROCESSING:
        batch.choose_by_reason("failed", _PER_REASON, stage)
    batch.choose(("sample", ""), _SAMPLE, batch.where("stage", None), scores=batch.random_order)


def _image_problems(summary: Summary) -> list[ImageProblem]:
    commonest = sorted((-count, name) for name, count in summary.tallies["image_problems"].items() if name)
    return [
        ImageProblem(
            name, -negated, images.SETTINGS.get(name), summary.shown("dropped", name), summary.shown("spared", name)
        )
        for negated, name in commonest
    ]
