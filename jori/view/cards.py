"""What a list shows of each of its rows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jori.schemas.tables import VERDICT
from jori.view.content import PLACE_COLUMNS, TEXT_COLUMNS, Picture, Text, pictures_of, plain_text
from jori.view.tables import Row
from jori.view.visit import Visit

# They hold the text of the rows of `signals`.
TEXT_TABLES = ("kept", "problems", "solved_problems", "items", "rejected")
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
    at = {row["id"]: place for row, place in zip(rows, places, strict=True)}
    for name in TEXT_TABLES if table == "signals" else ():
        if name in version.manifest.tables:
            ids = [row["id"] for row in rows if row["id"] not in texts and (name != "kept" or not row["stage"])]
            texts |= version.rows_by_id(name, ids, [*TEXT_COLUMNS, "id", "answer"], at)
    cards = []
    for row in rows:
        listed, _ = pictures_of(visit, row, {}) if table == "signals" else pictures_of(visit, {}, row)
        found = [picture for picture in listed if picture.address]
        first = next((picture for picture in found if not picture.problem), found[0] if found else None)
        text = snippet(plain_text(row | texts.get(row["id"], {})) or row.get("detail") or "", phrase_pattern(phrase))
        cards.append(Card(row, text, first, len(found), {name: row[name] for name in measures}))
    return cards


def phrase_pattern(phrase: str) -> re.Pattern[str]:
    """A space stands for any white space, which a list shows alike. RE2 reads the pattern too."""
    return re.compile("[\\s\xa0\u3000]+".join(map(re.escape, phrase.split())), re.IGNORECASE)


def snippet(text: str, pattern: re.Pattern[str]) -> Text:
    """The start of the text, or the surroundings of the phrase."""
    start = max(found.start() - _CHARS_BEFORE_MATCH, 0) if (found := pattern.search(text)) else 0
    shown = "…" * bool(start) + text[start : start + _CHARS] + "…" * (len(text) > start + _CHARS)
    return Text(shown, [found.span() for found in pattern.finditer(shown)] if pattern.pattern else [])
