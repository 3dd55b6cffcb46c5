"""What the steps of the pdf and benchmark flows hand each other, and keep in the step cache."""

from collections import Counter
from typing import NamedTuple

from pydantic import BaseModel

from jori.tasks.engine.rules import Verdict


class Page(BaseModel):
    number: int
    image: str | None = None  # relative to OUTPUT
    width: int | None = None
    height: int | None = None
    rotation: int = 0
    other_rotations: list[str] = []  # the images of this page that the reader also saw
    markdown: str | None = None
    method: str | None = None
    verdict: Verdict | None = None


class Metadata(BaseModel):
    expected_reader: str
    domain: str
    author_expertise: str


class Document(BaseModel):
    """All that is measured of a document. One with a verdict has no pages."""

    id: str
    source_file: str
    verdict: Verdict | None = None
    pages: list[Page] = []
    pixels: str | None = None  # the fingerprint of its page images, as they were drawn
    language: str = "en"
    metadata: Metadata | None = None
    signature: str | None = None  # in hex; None if it has no word
    bill: Counter[str] = Counter()

    @property
    def written_pages(self) -> list[Page]:
        return [page for page in self.pages if page.markdown]

    @property
    def text(self) -> str:
        return "\n\n".join(page.markdown or "" for page in self.written_pages)

    @property
    def unread_share(self) -> float | None:
        return sum(page.verdict is not None for page in self.pages) / len(self.pages) if self.pages else None

    def at(self, numbers: list[int]) -> list[Page]:
        return [self.pages[number - 1] for number in numbers]


class Topic(NamedTuple):
    """What one question is to be about."""

    pages: list[int]
    type: str | None = None  # of a benchmark item
    needs_label: bool = False
    edu_score: float | None = None  # a scorer's
    verdict: Verdict | None = None  # of that score


class Attempt(BaseModel):
    """One question and its verdict, as far as it got."""

    kind: str
    type: str | None = None
    question: str | None = None
    answer: str | None = None
    correct: bool | None = None
    evidence_pages: list[int] | None = None
    confidence: float | None = None
    difficulty: str | None = None
    standalone: bool | None = None
    check: str | None = None
    problem: str | None = None


class Outcome(BaseModel):
    """Without a verdict, its last attempt is a verified question."""

    pages: list[int]
    label: int | None = None
    attempts: list[Attempt] = []
    verdict: Verdict | None = None


class Answers(BaseModel):
    outcomes: list[list[Outcome]]  # of each topic, which has several if it had to be split
    bill: Counter[str]
