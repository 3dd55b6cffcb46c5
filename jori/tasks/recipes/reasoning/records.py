"""All that is found out about one image, as the step cache keeps it."""

from collections import Counter

from pydantic import BaseModel

from jori.tasks.engine.rules import Verdict

LETTERS = "ABCD"


class Object(BaseModel):
    tag: str
    box: list[float]


class Spread(BaseModel):
    questions: int
    distance: float
    repeats: float


class Behaviours(BaseModel):
    subgoals: int
    verification: int
    backtracking: int


class Thought(BaseModel):
    think: str
    choice: int | None


class Trace(BaseModel):
    short: Thought
    cue: str
    long: Thought | None = None  # the short one, the cue and what the thinker added
    verdict: Verdict | None = None
    short_behaviours: Behaviours | None = None
    long_behaviours: Behaviours | None = None


class Problem(BaseModel):
    name: str  # within its image
    level: str
    question: str = ""
    options: list[str] = []  # the right one first, until they are placed
    right: int = 0
    object: Object | None = None
    parts: list[str] = []
    similarity: float | None = None
    agreement: float | None = None
    solve_rate: float | None = None
    thoughts: list[Thought] = []  # the rollouts that can be learnt from
    traces: list[Trace] = []
    verdict: Verdict | None = None

    @property
    def text(self) -> str:
        return "\n".join([self.question, *(f"({LETTERS[place]}) {one}" for place, one in enumerate(self.options))])

    @property
    def with_answer(self) -> str:
        return f"{self.question} {self.options[self.right]}"


class Study(BaseModel):
    hash: str | None = None
    width: int | None = None
    height: int | None = None
    language: str = "en"
    caption: str | None = None
    objects: list[Object] = []
    problems: list[Problem] = []
    grounded_spread: Spread | None = None
    caption_spread: Spread | None = None
    verdict: Verdict | None = None
    bill: Counter[str] = Counter()
