"""What the steps of the pdf and benchmark flows hand each other, and keep in the step cache."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from jori.infra.hashing import fingerprint
from jori.tasks.engine.rules import Verdict

PAGES_STEP, QUESTIONS_STEP = "pages", "questions"  # their entries hold a Document and its Answers
CROSS_PAGE, UNANSWERABLE = "cross_page", "unanswerable"
KINDS = ("reasoning", "basic", CROSS_PAGE, UNANSWERABLE)
TWIN_SUFFIX = "&twin"  # after the id of the question that it was made from
_EXCERPT_CHARS = 6000
_SECTIONS = 4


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
    """All that is measured of a document. One that is cached with a verdict has no pages."""

    id: str
    source_file: str
    verdict: Verdict | None = None
    pages: list[Page] = []
    pixels: str | None = None  # the fingerprint of its page images, as they were drawn
    language: str = "en"
    metadata: Metadata | None = None
    signature: str | None = None  # its MinHash in hex; None if it has no word
    bill: Counter[str] = Counter()

    @property
    def written_pages(self) -> list[Page]:
        return [page for page in self.pages if page.markdown]

    @property
    def read_pages(self) -> list[Page]:
        """Blank ones too."""
        return [page for page in self.pages if not page.verdict]

    @property
    def text(self) -> str:
        return "\n\n".join(page.markdown or "" for page in self.written_pages)

    @property
    def unread_share(self) -> float | None:
        return sum(page.verdict is not None for page in self.pages) / len(self.pages) if self.pages else None

    def at(self, numbers: list[int]) -> list[Page]:
        return [self.pages[number - 1] for number in numbers]

    def chunks(self, max_pages: int) -> list[list[int]]:
        """Blank pages, and pages without Markdown, are in none."""
        return even_chunks([page.number for page in self.written_pages], max_pages)

    def chunk_id(self, numbers: list[int]) -> str:
        return f"{self.id}#pages={numbers[0]}-{numbers[-1]}"

    def excerpt(self, numbers: list[int]) -> str:
        """What a chunk's educational value is judged by, by the writer and by a scorer alike."""
        return "\n\n".join((page.markdown or "")[: _EXCERPT_CHARS // len(numbers)] for page in self.at(numbers))


def page_id(document: str, number: int) -> str:
    return f"{document}#page={number}"


def fetched_name(document: str) -> str:
    """Of its PDF in a run's scratch folder."""
    return f"{fingerprint(document)}.pdf"


def even_chunks(numbers: Sequence[int], max_pages: int) -> list[list[int]]:
    """As few as `max_pages` allows, the longer ones first: 7 pages give 4+3, and 9 give 3+3+3."""
    count = -(-len(numbers) // max_pages)
    size, longer = divmod(len(numbers), count or 1)
    bounds = [index * size + min(index, longer) for index in range(count + 1)]
    return [list(numbers[start:end]) for start, end in itertools.pairwise(bounds)]


def spread_sets(numbers: Sequence[int], max_pages: int) -> list[list[int]]:
    """Deals pages into sets of at most `max_pages`, each with a run of pages from every quarter of the document."""
    sections = even_chunks(numbers, -(-len(numbers) // min(_SECTIONS, max_pages)) or 1)
    count = -(-len(numbers) // max_pages)
    sets: list[list[int]] = [[] for _ in range(count)]
    dealt = 0
    for section in sections:
        # As many as each set would get if pages were dealt one by one, so that the sets differ by one page at most.
        sizes = Counter(turn % count for turn in range(dealt, dealt + len(section)))
        remaining = iter(section)
        for index, pages in enumerate(sets):
            pages += itertools.islice(remaining, sizes[index])
        dealt += len(section)
    return sets


def cross_page_subject(images: Sequence[str]) -> str:
    """What the replies about any set of a document's pages are stored under, so that a purge can find them."""
    return " ".join([CROSS_PAGE, *images])


class Topic(NamedTuple):
    """The pages that one or several questions are to be about."""

    pages: list[int]
    type: str | None = None  # of a benchmark item
    needs_label: bool = False
    edu_score: float | None = None  # a scorer's
    verdict: Verdict | None = None  # of that score; such a topic is not asked about
    is_cross_page: bool = False


class Attempt(BaseModel):
    """One question and its verdict, as far as it got."""

    kind: str
    number: int | None = None  # among the questions of its kind about these pages
    type: str | None = None
    question: str | None = None
    answer: str | None = None
    solution: str | None = None  # the verifier's own, from before it saw the answer
    solution_pages: list[int] | None = None
    agrees: bool | None = None
    correct: bool | None = None
    evidence_pages: list[int] | None = None
    confidence: float | None = None
    difficulty: str | None = None
    standalone: bool | None = None
    check: str | None = None
    problem: str | None = None
    think: str | None = None
    trace: str | None = None  # kept, or why `think` is not

    @property
    def wording(self) -> str:
        """What two questions that ask the same have in common."""
        return " ".join(str(self.question).casefold().split())


class Outcome(BaseModel):
    """Without a verdict, its last attempt is a verified question."""

    pages: list[int]
    name: str | None = None  # what its id has after the pages; None if it is only a chunk
    label: int | None = None
    attempts: list[Attempt] = []
    verdict: Verdict | None = None

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]


class Answers(BaseModel):
    outcomes: list[list[Outcome]]  # of each topic without a verdict, with one for each question
    bill: Counter[str]
