"""The list of a table's rows, searched, filtered, sorted and in pages."""

import math
from typing import NamedTuple

import numpy as np
from starlette.responses import RedirectResponse, Response

from jori.infra.errors import UserError
from jori.tasks.data.text.normal import nfc
from jori.view.cards import cards_at
from jori.view.compare import not_kept_in
from jori.view.search import search
from jori.view.tables import TableReader, counts_of
from jori.view.thresholds import changed_thresholds, find_crossing
from jori.view.visit import Visit

ROWS_PER_PAGE = 25
_FACETS = ("unit", "stage", "reason", "source_file")
_LINKS = ("duplicate_of", "document", "image_id", "problem")  # columns that name another record
_VALUES_PER_FACET, _MAX_PHRASE_CHARS = 40, 5000


class Range(NamedTuple):
    signal: str
    low: str
    high: str

    def __str__(self) -> str:
        return ":".join(self)

    def holds(self, table: TableReader) -> np.ndarray:
        try:
            low, high = float(self.low or "-inf"), float(self.high or "inf")
        except ValueError:
            raise UserError(f"The bounds of {self.signal} must be numbers.") from None
        values = table.numbers(self.signal)
        return (values >= low) & (values <= high)


def records_page(visit: Visit) -> Response:
    query, version, name = visit.query, visit.version, visit.query.get("table") or "signals"
    table, phrase, measures = version.table(name), nfc(query.get("q", "").strip()), version.measures(name)
    if len(phrase) > _MAX_PHRASE_CHARS:
        raise UserError(f"Search for at most {_MAX_PHRASE_CHARS:,} characters.")
    if "id" not in table.schema.names:
        raise UserError(f"The rows of the table {name} have no ids.")
    if "signal" in query:  # from the form, whose three fields make one range
        added = str(Range(query["signal"], query.get("low", ""), query.get("high", "")))
        return RedirectResponse(
            visit.changed(range=[*query.getlist("range"), added], signal=None, low=None, high=None), 303
        )
    if phrase and table.places_of([phrase]):
        return RedirectResponse(visit.record_link(phrase), 303)

    ranges = [Range(*given.rsplit(":", 2)) for given in query.getlist("range") if given.count(":") > 1]
    order = query.get("sort", "")
    about = [*dict.fromkeys([*(each.signal for each in ranges), *[order.removeprefix("-")] * bool(order)])]
    if unknown := [signal for signal in about if signal not in measures]:
        raise UserError(f"This table has no signal {unknown[0]}. It has: {', '.join(measures) or 'none'}.")
    wanted = np.ones(table.rows, bool)
    for each in ranges:
        wanted &= each.holds(table)
    for column in _LINKS:
        if query.get(column) and column in table.schema.names:
            wanted &= table.is_in(column, [query[column]])
    found = search(version, name, phrase) if phrase else None
    searched = found.share_done if found else 1  # before the matches, which another request may add to
    wanted &= found.matches if found else True
    if name == "signals":
        wanted &= _by_verdict(visit)
        about += [rule.signal for rule in version.rules if rule.setting in changed_thresholds(visit)]
    facets, wanted = _facets(visit, table, wanted)

    places = np.flatnonzero(wanted)
    if order:
        values = table.numbers(order.removeprefix("-"))[places]
        places = places[np.argsort(-values if order.startswith("-") else values, kind="stable")]
    pages = max(math.ceil(len(places) / ROWS_PER_PAGE), 1)
    page = min(max(visit.whole_number("page", 1), 1), pages)
    shown = places[(page - 1) * ROWS_PER_PAGE : page * ROWS_PER_PAGE].tolist()
    cards = cards_at(visit, shown, name, about, phrase)
    if found:
        cards = [card._replace(text=found.snippets.get(at, card.text)) for at, card in zip(shown, cards, strict=True)]
    listing = {"table": name, "count": len(places), "page": page, "pages": pages, "cards": cards}
    filters = {"facets": facets, "ranges": ranges, "measures": measures, "links": _LINKS}
    return visit.render("records", **listing, **filters, searched=searched, unread=found.unread if found else 0)


def _by_verdict(visit: Visit) -> np.ndarray:
    query, version = visit.query, visit.version
    wanted = np.ones(version.signals.rows, bool)
    if query.get("verdict") in ("kept", "rejected"):
        wanted &= version.is_kept == (query["verdict"] == "kept")
    if query.get("crossing") in ("gained", "lost"):
        crossing = find_crossing(version, changed_thresholds(visit))
        wanted &= np.isin(np.arange(len(wanted)), getattr(crossing, query["crossing"]))
    if query.get("not_kept_in"):
        wanted &= not_kept_in(version, visit.open(query["not_kept_in"]))
    return wanted


def _facets(visit: Visit, table: TableReader, wanted: np.ndarray) -> tuple[dict[str, list], np.ndarray]:
    """Each column's commonest values among the rows that the other filters leave, and the rows that all leave."""
    names, shown = [name for name in _FACETS if name in table.schema.names], visit.version.shown
    table.columns(*names)  # in one pass over the files
    chosen = {}
    for name in filter(visit.query.get, names):
        values = table.column(name).dictionary.to_pylist()
        if visit.query[name] not in values:  # it may be stored unmasked
            chosen[name] = table.is_in(name, [value for value in values if shown(value) == visit.query[name]])
        else:
            chosen[name] = table.is_in(name, [visit.query[name]])
    facets = {}
    for name in names:
        left = np.logical_and.reduce([wanted, *(rows for other, rows in chosen.items() if other != name)])
        counts = list(counts_of(table.column(name).filter(left)).items())[:_VALUES_PER_FACET]
        facets[name] = [(shown(value), count) for value, count in counts]
    return facets, np.logical_and.reduce([wanted, *chosen.values()])
