"""What a list shows of each of its rows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jori.schemas.tables import VERDICT
from jori.view.content import PLACE_COLUMNS, TEXT_COLUMNS, Picture, Text, pictures_of, plain_text
from jori.view.tables import Row
from jori.view.visit import Visit

_CHARS, _CHARS_BEFORE_MATCH = 280, 60
_COLUMNS = (*VERDICT.names, *TEXT_COLUMNS, *PLACE_COLUMNS, "unit", "images", "answer")


class Card(NamedTuple):
    row: Row
    text: Text
    picture: Picture | None
    pictures: int
    values: dict[str, float | None]  # of the signals that the list is about


def cards_at(
    visit: Visit, places: Sequence[int], table: str = "signals", measures: Sequence[str] = (), phrase: str = ""
) -> list[Card]:
    version = visit.version
    rows = version.rows(table, places, [*dict.fromkeys([*_COLUMNS, *measures])])
    texts: dict[str, Row] = {}
    for name in ("kept", "problems", "items", "rejected") if table == "signals" else ():
        if name in version.manifest.tables:
            ids = [row["id"] for row in rows if row["id"] not in texts and (name != "kept" or not row["stage"])]
            texts |= version.rows_by_id(name, ids, [*TEXT_COLUMNS, "id", "answer"])
    cards = []
    for row in rows:
        listed, _ = pictures_of(visit, row, {}) if table == "signals" else pictures_of(visit, {}, row)
        found = [picture for picture in listed if picture.address]
        first = next((picture for picture in found if not picture.problem), found[0] if found else None)
        text = _snippet(plain_text(row | texts.get(row["id"], {})) or row.get("detail") or "", phrase)
        cards.append(Card(row, text, first, len(found), {name: row[name] for name in measures}))
    return cards


def _snippet(text: str, phrase: str) -> Text:
    """The start of the text, or the surroundings of the phrase."""
    pattern = re.compile(re.escape(phrase), re.IGNORECASE)
    start = max(found.start() - _CHARS_BEFORE_MATCH, 0) if (found := pattern.search(text)) else 0
    snippet = "…" * bool(start) + text[start : start + _CHARS] + "…" * (len(text) > start + _CHARS)
    return Text(snippet, [found.span() for found in pattern.finditer(snippet)] if phrase else [])
