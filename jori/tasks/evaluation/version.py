"""The steps of an evaluation, from the check of its input to its report and sealed version."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill
from jori.infra.models.roles import identities
from jori.infra.runner import InProcess, shares
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import Evaluation, Manifest, Score, Stage
from jori.tasks.data.prompts import Prompts
from jori.tasks.engine.lookup import rows_with_ids
from jori.tasks.engine.models import check_servers, check_servers_for_new_input
from jori.tasks.engine.publish import new_manifest, seal, version_id
from jori.tasks.engine.report.images import make_thumbnails
from jori.tasks.engine.report.page import write_page
from jori.tasks.engine.report.summary import Picture
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import file_slots, write_tables
from jori.tasks.engine.usage import usage
from jori.tasks.evaluation.compare import estimate
from jori.tasks.evaluation.items import Item
from jori.tasks.evaluation.overlap import find_overlap
from jori.tasks.evaluation.pictures import inspect_images
from jori.tasks.evaluation.pointing import Pointer
from jori.tasks.evaluation.scoring import REPLIES, SCORES, Answered, reply_row, with_circular_scores
from jori.tasks.evaluation.setup import Setup, set_up
from jori.tasks.evaluation.translation import translations_table
from jori.tasks.training.data.datasets import Dataset

_EXAMPLES, _PICTURES = 4, 3
_OUTCOMES = ("Right", "Partly right", "Not right", "Unparsed", "No verdict")


def _outcome(row: dict[str, Any]) -> str:
    if not row["parsed"] or row["problem"]:
        return "No verdict" if row["parsed"] else "Unparsed"
    return "Right" if row["score"] == 1 else "Partly right" if row["score"] else "Not right"


def write_report(
    run: Run[EvaluateSettings],
    manifest: Manifest,
    items: Sequence[Item],
    rows: Sequence[dict[str, Any]],
    trained_on: Sequence[Dataset],
) -> None:
    examples: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {outcome: [] for outcome in _OUTCOMES})
    pictures = []
    for item, row in sorted(zip(items, rows, strict=False), key=lambda pair: fingerprint(pair[0].id)):
        if len(chosen := examples[item.benchmark][_outcome(row)]) < _EXAMPLES:
            shown = [image for image in item.shown[:_PICTURES] if not image.page]
            pictures.append([Picture(None, image.file.path, image.width, image.height, None) for image in shown])
            chosen.append(row | {"pictures": [image.file.path for image in shown]})
    write_page(
        run.output,
        manifest,
        Path(__file__).with_name("report.html.jinja"),
        settings=dotted(run.settings.model_dump(mode="json", exclude=run.settings.OPERATIONAL)),
        examples=dict(examples),
        thumbnails=make_thumbnails(run.runner, run.output, pictures),
        overlap=Counter((row["benchmark"], row.get("overlap")) for row in rows),
        trained_on=trained_on,
        rule_anchors={},
    )


_ITEMS_PER_TASK = 5000
Row = dict[str, Any]

REVISION = 4  # raise it when the same model and benchmarks give other requests or scores


def check_input(run: Run[EvaluateSettings]) -> None:
    model = set_up(run, InProcess(), None).model
    (check_servers_for_new_input if model.role.revision else check_servers)(run, model.roles)


def warm_up() -> None:
    """A worker imports this module, and with it all that it needs, to call this."""


def read_benchmarks(run: Run[EvaluateSettings]) -> tuple[Setup, list[Item]]:
    setup = set_up(run, run.runner, run.scratch)
    run.warnings += setup.suite.warnings
    return setup, inspect_images(run.runner, setup.suite.items, run.settings.pages)


def evaluation_version(run: Run[EvaluateSettings], setup: Setup, items: list[Item], reply_scope: str) -> str:
    images = [[image.hash for image in item.shown] for item in items]
    losses = {name: benchmark.version for name, benchmark in setup.suite.losses.items()}
    model = identities(setup.model.roles), setup.model.notes, reply_scope
    # These may come from files beside the source, whose stamps are no part of the id.
    texts = [
        [list(item.answers), item.for_judge, item.translation] for item in items if item.for_judge or item.translation
    ]
    return version_id(run, REVISION, model, setup.prompts, images, texts, losses, setup.trained_on)


def score_replies(run: Run[EvaluateSettings], setup: Setup, items: list[Item], answers: list[Answered]) -> list[Row]:
    tasks = shares(list(zip(items, answers, strict=True)), lambda _: 1, _ITEMS_PER_TASK, run.runner.workers)
    rows = itertools.chain(*run.runner.map("score", partial(_score, setup.pointer, setup.prompts), tasks))
    overlap, warnings = find_overlap(run, items, setup.trained_on, setup.model)
    run.warnings += warnings
    return [row | {"overlap": overlap.get(place)} for place, row in enumerate(with_circular_scores(items, list(rows)))]


def _score(pointer: Pointer | None, prompts: Prompts, pairs: list[tuple[Item, Answered]]) -> list[Row]:
    return [reply_row(pointer, prompts, *pair) for pair in pairs]


def seal_evaluation(
    run: Run[EvaluateSettings], setup: Setup, version: str, items: list[Item], rows: list[Row], bill: Bill
) -> Manifest:
    """`rows` starts with those of `items`."""
    replies = pa.Table.from_pylist(rows, REPLIES)
    scores = pa.Table.from_pylist(estimate([replies], [], run.settings.seed), SCORES)
    tables = {"scores": scores, "replies": replies}
    if translations := translations_table(items, [row["question"] for row in rows[: len(items)]]):
        tables["translations"] = translations
    written = write_tables(file_slots(run, version, ["all"])[0], tables)
    problems = Counter(row["problem"] for row in rows if not row["parsed"])
    stage = Stage(
        name="parse", unit="items", entered=len(rows), rejected=problems.total(), reasons=dict(problems.most_common())
    )
    run.work.measured = len(rows)
    manifest = new_manifest(run, version, [stage], written.tables)
    manifest.usage = usage(bill, setup.model.roles)
    manifest.evaluation = Evaluation(
        model=setup.model.name,
        revision=setup.model.role.revision,
        scores=[Score(**row) for row in scores.to_pylist()],
        notes=setup.notes,
        left_out=setup.suite.left_out,
    )
    write_report(run, manifest, items, rows, setup.trained_on)
    return seal(run, manifest, files=written.files, entries=sorted(run.workspace.entries))


def find_replies(output: str, manifest: Manifest, id: str) -> list[Row]:
    """Several benchmarks may use one id."""
    if rows := [row for name in manifest.tables["replies"].files for row in rows_with_ids(f"{output}/{name}", [id])]:
        return rows
    raise UserError(f"Version {manifest.version} of {output} has no item with the id {id!r}.")
