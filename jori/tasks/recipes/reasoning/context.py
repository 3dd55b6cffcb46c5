"""The state of one image on its way through the stages: its result so far, and the models that it can ask."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import orjson
from pydantic import BaseModel

from jori.infra.hashing import fingerprint
from jori.infra.models.client import Client
from jori.infra.models.requests import Picture, Request
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.data.prompts import fill
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.rules import Rule, Verdict

Schema = TypeVar("Schema", bound=BaseModel)
LETTERS = "ABCD"
WRITING_TEMPERATURE = 0.7
_PLACES = {
    "en": (("high up", "halfway up", "low down"), ("far left", "left", "in the middle", "right", "far right")),
    "ko": (("위쪽", "중간 높이", "아래쪽"), ("맨 왼쪽", "왼쪽", "가운데", "오른쪽", "맨 오른쪽")),
}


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
    options: list[str] = []  # the right one first, until they are shuffled
    right: int = 0
    object: Object | None = None
    parts: list[str] = []  # the names of the problems that are among its steps
    steps: list[str] = []
    similarity: float | None = None
    blind_solve_rate: float | None = None
    agreement: float | None = None
    image_agreement: float | None = None
    solve_rate: float | None = None
    thoughts: list[Thought] = []  # the rollouts that can be learnt from
    traces: list[Trace] = []
    verdict: Verdict | None = None

    @property
    def text(self) -> str:
        return "\n".join([self.question, *(f"({LETTERS[index]}) {text}" for index, text in enumerate(self.options))])

    @property
    def with_answer(self) -> str:
        return f"{self.question} {self.options[self.right]}"

    def thoughts_that_end(self, right: bool) -> list[Thought]:
        return [thought for thought in self.thoughts if (thought.choice == self.right) is right]


class ImageResult(BaseModel):
    """All that is found out about one image. The step cache keeps it as JSON."""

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
    dropped: Counter[str] = Counter()  # by purpose/reason: the replies that are not used and have no row of their own


def threshold_verdict(rules: Sequence[Rule], signals: Mapping[str, Any]) -> Verdict | None:
    """The first rule that a problem's signals so far break. Both the run and `jori tune` decide with this."""
    for rule in rules:
        if (value := signals.get(rule.signal)) is not None and rule.breaks(value):
            return Verdict(stage=rule.stage, reason=rule.reason, value=value, threshold=rule.threshold)
    return None


def detector_model(settings: ReasoningSettings) -> tuple[Any, ...]:
    """The arguments of `Client.local`: the number of copies, then all that the results depend on."""
    model = settings.detector
    return model.actors, "jori.infra.models.detector:Detector", model.name, model.revision, tuple(model.labels)


def embedder_model(settings: ReasoningSettings) -> tuple[Any, ...]:
    model = settings.embedder
    return model.actors, "jori.infra.models.embedder:Embedder", model.name, model.revision


def needs_embedder(settings: ReasoningSettings) -> bool:
    return settings.dedup.max_similarity is not None or settings.measures.images > 0


def with_boxes(objects: Sequence[Object]) -> str:
    return "\n".join(f"- {object.tag} {object.box}" for object in objects)


def with_places(objects: Sequence[Object], language: str) -> str:
    """In words, from left to right, since a thinker that is shown numbers quotes them."""
    rows, columns = _PLACES.get(language, _PLACES["en"])
    centres = sorted(((o.box[0] + o.box[2]) / 2, (o.box[1] + o.box[3]) / 2, o.tag) for o in objects)
    return "\n".join(f"- {tag}: {rows[min(int(y * 3), 2)]}, {columns[min(int(x * 5), 4)]}" for x, y, tag in centres)


class ImageContext(NamedTuple):
    """Request context for one image."""

    client: Client
    recipe: Recipe[ReasoningSettings]
    rules: Sequence[Rule]
    result: ImageResult
    picture: Picture

    @property
    def settings(self) -> ReasoningSettings:
        return self.recipe.settings

    def rng(self, *purpose: Any) -> random.Random:
        """By the image's content, so that no renaming changes a request."""
        return random.Random(fingerprint(self.settings.seed, self.result.hash, purpose))

    def apply_thresholds(self, problem: Problem) -> None:
        problem.verdict = threshold_verdict(self.rules, vars(problem))

    def prompt(self, name: str, **values: str) -> str:
        scene = {"caption": self.result.caption or "", "objects": with_boxes(self.result.objects)}
        return fill(self.recipe.prompts, name, self.result.language, **scene | values)

    def count_dropped(self, purpose: str, reason: str, count: int = 1) -> None:
        if count > 0:
            self.result.dropped[f"{purpose}/{reason}"] += count

    def request(self, purpose: str, parts: Sequence[str | Picture], max_tokens: int, temperature: float = 0) -> Request:
        return Request(purpose, parts, max_tokens, temperature, about=self.result.hash)

    async def write(
        self, purpose: str, prompt: str, schema: type[Schema], temperature: float = WRITING_TEMPERATURE, sample: int = 0
    ) -> Schema:
        request = self.request(purpose, [prompt], self.settings.questions.max_tokens, temperature)
        return await self.client.ask_for(self.result.bill, "writer", request._replace(sample=sample), schema)

    async def similarities(self, texts: list[str]) -> list[list[float]]:
        return await self._call_local(embedder_model(self.settings), texts, "similarities", texts)

    async def detector_needs_labels(self) -> bool:
        return await self._call_local(detector_model(self.settings), "needs_labels", "needs_labels")

    async def detect(self, jpeg: bytes, labels: Sequence[str]) -> list[dict[str, Any]]:
        input_key = (self.picture.hash, labels) if labels else self.picture.hash
        return await self._call_local(detector_model(self.settings), input_key, "detect", jpeg, labels)

    async def _call_local(self, model: tuple[Any, ...], input_key: Any, method: str, *arguments: Any) -> Any:
        """Stored like a reply: floats that differed on another machine would change the requests that follow."""

        async def compute() -> str:
            return orjson.dumps(await (await self.client.local(*model)).call(method, *arguments)).decode()

        key = fingerprint(model[1:], input_key)
        return orjson.loads(await self.client.stored(str(self.result.hash), key, compute))
