"""Telling a reply that repeats itself from a document that does.

A loop is a run: one unit, repeated back to back. How long a run may be depends on what its unit is made of, since real
pages hold long rules and many blank rows, but hardly ever one sentence ten times.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class _Limit(NamedTuple):
    repeats: int
    characters: int


class _Run(NamedTuple):
    start: int
    unit: str
    repeats: int


# A run is a loop once it reaches both figures of any one limit of its kind.
_PROSE_LIMITS = (_Limit(10, 200), _Limit(4, 1200))
_FORM_LIMITS = (_Limit(30, 200), _Limit(8, 2500))
_FILLER_LIMITS = (_Limit(100, 1000),)
# More rows than a page holds: below that, a row with a counter may be a numbered form.
_COUNTED_REPEATS = 150
_PROBE_LENGTHS = (64, 128, 256, 512, 1024, 2048, 4096)

_CELL_TAG = re.compile(r"</?t[dhr]\b[^<>]{0,80}>")
_SPACER = re.compile(r"<br ?/?>|&(?:nb|e[mn])sp;|\\\\?(?:q?quad|[cl]?dots?|hline)")
_LETTER = re.compile(r"[^\W\d_ㆍ]")  # Korean leaders are often made of ㆍ, which Unicode counts as a letter
_FORM_MARK = re.compile(r"[|□☐]|_\\?_|\.{4}|\( +\)|\[ +\]")
_NUMBER = re.compile(r"[0-9]{1,9}")


def is_looping(text: str) -> bool:
    """Whether any part of a reply repeats more than a real text would. The time is linear in the length."""
    plain = _without_markup(text)
    return any(_is_too_long(run) for run in _runs(plain)) or _counts_on(plain)


def _without_markup(text: str) -> str:
    """An HTML table, or Markdown inside a JSON string, is judged as the Markdown would be."""
    text = text.replace("\\n", "\n").replace("</tr>", "\n")
    return _SPACER.sub("    ", _CELL_TAG.sub("|", text))


def _runs(text: str) -> Iterator[_Run]:
    """Every run of at least four repeats and 160 characters, and some shorter ones.

    Within a run, a probe at least as long as the unit next occurs exactly one unit later.
    """
    for length in _PROBE_LENGTHS:
        at = 0
        while at + length < len(text):
            again = text.find(text[at : at + length], at + 1, at + 2 * length)
            if again < 0:
                at += length // 2
                continue
            run = _run_through(text, at, again - at)
            yield run
            # The next run may begin within this one's last probe.
            at = max(at + length // 2, run.start + run.repeats * len(run.unit) - length)


def _run_through(text: str, at: int, period: int) -> _Run:
    unit = text[at : at + period]
    start, end = at, at + period
    for stride in (unit * -(-32 // period), unit):  # long strides first, or a page of leaders is slow
        while text.endswith(stride, 0, start):
            start -= len(stride)
        while text.startswith(stride, end):
            end += len(stride)
    # The probe fell in mid-unit, so the pieces at the two ends may add up to one more.
    start -= _common_prefix(unit[::-1], text[max(start - period, 0) : start][::-1])
    end += _common_prefix(unit, text[end : end + period])
    return _Run(start, text[start : start + period], (end - start) // period)


def _common_prefix(first: str, second: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _is_too_long(run: _Run) -> bool:
    is_cell = "|" in run.unit and "\n" not in run.unit
    limits: tuple[_Limit, ...]
    if is_cell or not _LETTER.search(run.unit):
        limits = _FILLER_LIMITS
    else:
        limits = _FORM_LIMITS if _FORM_MARK.search(run.unit * 2) else _PROSE_LIMITS
    return any(run.repeats >= repeats and run.repeats * len(run.unit) >= characters for repeats, characters in limits)


def _counts_on(text: str) -> bool:
    """Whether a unit repeats with each of its numbers either unchanged or one higher."""
    shape, count = _NUMBER.subn("0", text)
    if count < _COUNTED_REPEATS:
        return False
    runs = {run for run in _runs(shape) if run.repeats >= _COUNTED_REPEATS and "0" in run.unit}
    if not runs:
        return False
    numbers = np.array(_NUMBER.findall(text), dtype=np.int64)
    places = np.array([zero.start() for zero in re.finditer("0", shape)])
    for run in runs:
        first, width = np.searchsorted(places, run.start), run.unit.count("0")
        if _has_counting_rows(numbers[first : first + run.repeats * width].reshape(-1, width)):
            return True
    return False


def _has_counting_rows(rows: np.ndarray) -> bool:
    steps = np.diff(rows, axis=0)
    counting = (steps.min(axis=1) >= 0) & (steps.max(axis=1) == 1)
    breaks = np.flatnonzero(np.concatenate(([True], ~counting, [True])))
    return bool(np.diff(breaks).max() >= _COUNTED_REPEATS)
