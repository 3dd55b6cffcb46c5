"""What the names of page images say about their order, and about which of them belong together."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_LAST_NUMBER = re.compile(r"(.*?)(\d+)\D*", re.DOTALL)
_FIRST_NUMBER = re.compile(r"(\D*)(\d+)")
_PAGE_TOTAL = re.compile(r"(?<=\d)[ _-]*of[ _-]*\d+\W*$", re.IGNORECASE)
_PAGE_WORD = re.compile(r"([ _.-]+(pages?|pg|p|페이지))?[ _.(\[#-]*$", re.IGNORECASE)
_TIME_TAKEN = re.compile(r"(19|20)\d\d\D?[01]\d\D?[0-3]\d\D*\d\d?\D?\d\d\D?\d\d")
_COVER = re.compile(r"(front|title|cover|(앞 ?)?표지)[ _-]?(cover|page)?", re.IGNORECASE)


class _Numbered(NamedTuple):
    series: str
    number: int | None


def natural(text: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", text.casefold()))]


def _numbered(stem: str) -> _Numbered:
    match = _LAST_NUMBER.fullmatch(_PAGE_TOTAL.sub("", stem))
    return _Numbered(_PAGE_WORD.sub("", match[1]), int(match[2])) if match else _Numbered(stem, None)


def has_number(stem: str) -> bool:
    return _numbered(stem).number is not None


def split_folder(stems: Sequence[str]) -> dict[str, list[str]] | None:
    """The documents in one folder, each in page order: by series, or under "" if all is one. None if it is unclear."""
    series: dict[str, list[tuple[int, str]]] = {}
    titles: dict[str, str] = {}
    for stem in sorted(stems):
        title, number = _numbered(stem)
        if number is not None:
            series.setdefault(titles.setdefault(title.casefold(), title), []).append((number, stem))
    numbered = [stem for pages in series.values() for _, stem in pages]
    loose = []
    for stem in sorted(set(stems) - set(numbered), key=lambda stem: (natural(stem), stem)):
        if stem.casefold() in titles:  # scan, scan (2), scan (3)
            series[titles[stem.casefold()]].append((-1, stem))
        else:
            loose.append(stem)

    in_order = {title: [stem for _, stem in sorted(pages)] for title, pages in series.items()}
    no_repeats = all(len(dict(pages)) == len(pages) for pages in series.values())
    each_starts_anew = all(title and min(pages)[0] <= 1 for title, pages in series.items())
    if len(series) > 1 and no_repeats and each_starts_anew:
        return None if loose else in_order
    pages = [stem for pages in in_order.values() for stem in pages]
    if len(series) > 1 or not no_repeats:
        if not (_first_numbers_count(numbered) or all(map(_TIME_TAKEN.search, numbered))):
            return None
        pages.sort(key=natural)
    covers = [stem for stem in loose if _COVER.fullmatch(stem)]
    return {"": covers + pages + [stem for stem in loose if stem not in covers]}


def _first_numbers_count(stems: Sequence[str]) -> bool:
    """As in 01_intro, 02_table_1, 03_table_2."""
    starts = {(match[1].casefold(), int(match[2])) for match in map(_FIRST_NUMBER.match, stems) if match}
    return len(starts) == len(stems) and len({word for word, _ in starts}) == 1
