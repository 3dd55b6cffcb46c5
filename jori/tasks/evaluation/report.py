"""The report of the evaluate flow."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jori.infra.dotted import dotted
from jori.infra.hashing import fingerprint
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.report.images import make_thumbnails
from jori.tasks.engine.report.page import write_page
from jori.tasks.engine.report.summary import Picture
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.items import Item
from jori.tasks.training.data.files import Dataset

_EXAMPLES, _PICTURES = 4, 3


def write_report(
    run: Run[EvaluateSettings],
    manifest: Manifest,
    items: Sequence[Item],
    rows: Sequence[dict[str, Any]],
    trained_on: Sequence[Dataset],
) -> None:
    examples: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {"Right": [], "Not right": [], "Unparsed": []})
    pictures = []
    for item, row in sorted(zip(items, rows, strict=False), key=lambda pair: fingerprint(pair[0].id)):
        outcome = "Unparsed" if not row["parsed"] else "Right" if row["score"] == 1 else "Not right"
        if len(chosen := examples[item.benchmark][outcome]) < _EXAMPLES:
            shown = [one for one in item.shown[:_PICTURES] if not one.page]
            pictures.append([Picture(None, one.file.path, one.width, one.height, None) for one in shown])
            chosen.append(row | {"pictures": [one.file.path for one in shown]})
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
