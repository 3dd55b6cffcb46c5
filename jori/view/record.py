"""One record whole: its text and images, its signals, a model's replies, and the records that it belongs with."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jori.infra.errors import RunError, UserError, describe
from jori.schemas.tables import VERDICT
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.pdf.records import page_id
from jori.view.cards import Card, cards_at
from jori.view.content import Content, content_of, mark, mark_differences
from jori.view.tables import Row
from jori.view.visit import Visit

_RELATED_ROWS = 12
# Columns that hold the id of another record.
_LINKS = ("duplicate_of", "counterpart", "document", "image_id", "problem")
_REPLIES = ("attempts", "check", "short", "cue", "think", "replies")


class Record(NamedTuple):
    id: str
    signals: Row  # empty for a row that has none, such as a page
    columns: Row  # of all its tables
    content: Content
    is_reread: bool
    problem: str | None  # why a rejected record could not be had whole


class Related(NamedTuple):
    table: str
    column: str
    rows: int
    cards: list[Card]


def record_page(visit: Visit) -> Response:
    version, id = visit.version, visit.query.get("id", "")
    place = visit.whole_number("row", -1) if "row" in visit.query else version.signals.places_of([id]).get(id)
    if place is not None and 0 <= place < version.signals.rows:
        id = version.signals.column("id")[place].as_py()
    if not (record := _load(visit, id)):
        raise HTTPException(404, "This version has no record with that id.")

    signals, rules = record.signals, [rule for rule in version.rules if record.signals.get(rule.signal) is not None]
    broken = [rule.signal for rule in rules if rule.reason == signals["reason"]]
    marked, marks = visit.query.get("mark") or next(iter(broken), None), 0
    beside = signals.get("duplicate_of") or record.columns.get("counterpart")
    other = _load(visit, beside) if isinstance(beside, str) and "mark" not in visit.query else None
    if other:
        mark_differences(record.content.sections, other.content.sections)
        mark_differences(other.content.sections, record.content.sections)
    elif version.recipe and marked in {rule.signal for rule in rules}:
        with suppress(UserError, OSError):  # a blocklist may have gone from the cache
            marks = mark(record.content.sections, partial(version.recipe.marks, version.stored, signals, marked))

    hidden = {*VERDICT.names, "unit", *record.content.columns, *(rule.signal for rule in version.rules)}
    fields = {name: _parsed(value) for name, value in record.columns.items() if name not in hidden}
    fields = {name: value for name, value in fields.items() if value not in (None, [], {}, "")}
    if _repeats_content(fields.get("excerpt"), record.content):
        del fields["excerpt"]
    links = {name: fields.pop(name) for name in _LINKS if isinstance(fields.get(name), str)}
    replies = {name: fields.pop(name) for name in _REPLIES if name in fields}
    return visit.render(
        "record",
        record=record,
        other=other,
        rules=rules,
        marked=marked,
        marks=marks,
        fields=fields,
        replies=replies,
        links={name: value for name, value in links.items() if value != id},
        related=_related(visit, id),
        place=place,
    )


def _repeats_content(excerpt: Any, content: Content) -> bool:
    """It does not where a recipe has made something else of the record, such as a model's caption."""
    shown = "".join("".join(text.text.split()) for section in content.sections for text in section.texts)
    return isinstance(excerpt, str) and "".join(excerpt.removesuffix("…").split()) in shown


def _load(visit: Visit, id: str) -> Record | None:
    version = visit.version
    tables = [name for name in version.manifest.tables if "id" in version.table(name).schema.names]
    rows = {name: row for name in tables for row in version.rows_by_id(name, [id]).values()}
    if not rows:
        return None
    signals, reread, problem = rows.pop("signals", {}), {}, None
    unopened: list[str | bytes | None] = []
    # What cannot be parsed cannot be masked.
    if signals.get("stage") not in (None, "read") and version.recipe:
        try:
            reread = version.recipe.reread(version.stored, signals)
            if not signals.get("images") and None in reread.get("texts", ()):
                unopened = version.recipe.unopened_images(version.stored, signals)
        except BadRow as bad:  # to today's reader
            problem = version.shown(bad.detail)
        except (UserError, RunError, OSError) as error:
            problem = version.shown(describe(error))
    row = {name: value for columns in (*rows.values(), reread) for name, value in columns.items()}
    if signals.get("stage") and not row.get("messages") and (markdown := _markdown_of_pages(visit, signals)):
        row["markdown"] = markdown
    return Record(id, signals, signals | row, content_of(visit, signals, row, unopened), bool(reread), problem)


def _markdown_of_pages(visit: Visit, signals: Row) -> str:
    """Of a rejected part of a document that was kept, since only such a document has rows in `pages`."""
    if "pages" not in visit.version.manifest.tables or not signals.get("pages") or not signals.get("document"):
        return ""
    ids = [page_id(signals["document"], number) for number in signals["pages"]]
    pages = visit.version.rows_by_id("pages", ids, ["markdown"])
    return "\n\n".join(filter(None, (pages[id]["markdown"] for id in ids if id in pages)))


def _parsed(value: Any) -> Any:
    """Metadata is stored as JSON."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _related(visit: Visit, id: str) -> list[Related]:
    """Its duplicates, and the pages, questions or traces that were made of it."""
    version, related = visit.version, []
    for name in [name for name in ("signals", "pages", "preferences") if name in version.manifest.tables]:
        table = version.table(name)
        for column in [column for column in _LINKS if column != "counterpart" and column in table.schema.names]:
            places = np.flatnonzero(table.is_in(column, [id]) & ~table.is_in("id", [id])).tolist()
            if places:
                related.append(Related(name, column, len(places), cards_at(visit, places[:_RELATED_ROWS], name)))
    return related
