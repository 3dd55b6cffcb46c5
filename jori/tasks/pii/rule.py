"""What every kind of personal data has in common: a shape to scan for, and a judge of each match."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import re2

# RE2 falls back to an engine a hundred times slower when its DFA outgrows this. Memory is taken only as needed.
DFA_BYTES = 64 << 20


class Span(NamedTuple):
    start: int
    end: int
    kind: str


class Candidate(NamedTuple):
    text: bytes
    start: int
    end: int
    previous: Span | None
    """The last span found before this candidate."""

    @property
    def value(self) -> bytes:
        return self.text[self.start : self.end]

    def before(self, size: int) -> bytes:
        return self.text[max(0, self.start - size) : self.start]

    def after(self, size: int) -> bytes:
        return self.text[self.end : self.end + size]

    def span(self, kind: str) -> Span:
        return Span(self.start, self.end, kind)


# The kind of a span that stays, unless the same value is masked elsewhere in the text.
DOUBTFUL = "doubtful"
# The label of a number that is known not to be personal data.
OTHER = "other"


class Rule(NamedTuple):
    shape: str
    """An RE2 pattern without capture groups, which would take the scan off the DFA."""
    judge: Callable[[Candidate], Span | None]


def options() -> Any:
    chosen = re2.Options()
    chosen.longest_match = True
    chosen.never_capture = True
    chosen.max_mem = DFA_BYTES
    return chosen


@cache
def compiled(pattern: str) -> Any:
    return re2.compile(pattern.encode(), options())


def contains(pattern: str, text: bytes) -> bool:
    return compiled(pattern).search(text) is not None


def any_of(words: str) -> str:
    """A pattern for any of the alternatives, which white space separates."""
    return f"(?:{'|'.join(words.split())})"
