"""manifest.json. Its paths are relative to OUTPUT."""

import re
from operator import attrgetter
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

FORMAT = 1


class Stage(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str
    unit: str
    entered: int = Field(alias="in")
    rejected: int
    reasons: dict[str, int]


class TableTraits(BaseModel):
    """What a recipe declares about a table. Training, evaluation and export go by this and by the table's columns.

    A plain table of training data needs only `kind`, as in `TableTraits(kind="conversations")`.
    """

    model_config = ConfigDict(frozen=True)

    kind: Literal["documents", "conversations", "preferences", "problems", "records"] = "records"
    """What a row is. SFT reads documents and conversations, DPO preferences and GRPO problems. Records are never
    trained on."""
    verifiable: bool = False
    """Whether some of its conversations have an answer that GRPO can check: a click target, or a choice of options."""
    group_by: str | None = None
    """Rows with one value in this column are held out together. Rows with one first image always are."""
    documents_table: str | None = None
    """The table that lists the page `images` of each document. Its `id` is the value of `group_by`."""
    test_only: bool = False
    """Whether it belongs to a benchmark, so that training refuses it and an export calls it a test set."""
    evaluation_layout: Literal["pdf", "twins"] | None = None
    """How `evaluate` asks its rows as questions. Any table that SFT reads also gives a held-out loss."""
    pii_masked: bool = False
    """Whether personal data is masked in it."""


def _released_traits() -> dict[str, dict[str, TableTraits]]:
    conversations = TableTraits(kind="conversations")
    about_pdfs = TableTraits(kind="conversations", group_by="document", documents_table="documents")
    test_pages = about_pdfs.model_copy(update={"test_only": True})
    test_items = test_pages.model_copy(update={"evaluation_layout": "pdf"})
    return {
        "interleaved": {"kept": TableTraits(kind="documents", pii_masked=True)}
        | dict.fromkeys(("rejected", "signals"), TableTraits(pii_masked=True)),
        "pdf": {"kept": about_pdfs, "pages": about_pdfs},
        "benchmark": {"kept": test_items, "items": test_items, "pages": test_pages}
        | dict.fromkeys(("rejected", "signals", "documents"), TableTraits(test_only=True)),
        "gui": {"kept": TableTraits(kind="conversations", verifiable=True)},
        "multi-image": {"kept": TableTraits(kind="conversations", verifiable=True, evaluation_layout="twins")},
        "reasoning": {
            "kept": conversations,
            "problems": TableTraits(kind="problems"),
            "preferences": TableTraits(kind="preferences"),
        },
    }


# By flow and table, for manifests that were written before tables had traits.
RELEASED_TRAITS = _released_traits()


def released_traits(flow: str, table: str) -> TableTraits:
    return RELEASED_TRAITS.get(flow, {}).get(table, TableTraits())


class Table(BaseModel):
    rows: int
    files: list[str]
    traits: TableTraits = TableTraits()


class StoredRule(BaseModel):
    """A threshold of the version, so that it can be shown and tuned without the code of the plugin that set it."""

    setting: str
    signal: str
    reason: str
    threshold: float | None
    description: str = ""


class Work(BaseModel):
    measured: int = 0
    model_calls: int = 0
    signals: dict[str, int] = {}  # the rows that each plugin signal was computed for


class Usage(BaseModel):
    """The replies that one role gave for one purpose."""

    role: str
    model: str
    purpose: str
    calls: int
    input_tokens: int
    output_tokens: int


class Estimate(BaseModel):
    """What the whole source would take, from a run with `limit`."""

    records: int
    usage: list[Usage]


class Scoring(BaseModel):
    """How the chunks of one language got their educational score. The last four describe a training, if any."""

    language: str
    scored_by: str  # writer or scorer
    why: str
    scorer: str | None = None
    trained_on: int | None = None
    held_out: int | None = None
    agreement: float | None = None
    commonest_agreement: float | None = None

    @property
    def sentence(self) -> str:
        by = "a scorer" if self.scorer else "the writer's labels"
        figures = self.held_out and (
            f" On {self.held_out:,} held-out rows it agrees {self.agreement:.1%} of the time, "
            f"and that guess {self.commonest_agreement:.1%}."
        )
        return f"Chunks in the language '{self.language}' are gated by {by}. {self.why}{figures or ''}"


class TrainedOn(BaseModel):
    source: str
    table: str | None
    flow: str | None  # null for the user's own files
    version: str | None
    rows: int | None


class Training(BaseModel):
    """What the train flow made, and from what."""

    model: str
    model_files: list[str]
    base_model: str
    base_revision: str | None
    datasets: list[TrainedOn]
    tokens: int
    loss: float | None  # of the last step
    held_out_loss: tuple[float, float] | None  # before and after the last stage
    held_out_margin: tuple[float, float] | None = None
    held_out_reward: tuple[float, float] | None = None
    tensorboard: str | None

    @property
    def held_out(self) -> dict[str, tuple[float, float]]:
        changes = {"loss": self.held_out_loss, "margin": self.held_out_margin, "reward": self.held_out_reward}
        return {name: change for name, change in changes.items() if change}


class Score(BaseModel):
    benchmark: str
    group: str
    metric: str
    value: float
    low: float | None
    high: float | None
    items: int

    @property
    def interval(self) -> str:
        return "" if self.low is None else f"{self.low:.3f} to {self.high:.3f}"


class Evaluation(BaseModel):
    """What the evaluate flow scored, and its table `scores`."""

    model: str
    revision: str | None
    scores: list[Score]
    notes: list[str]
    left_out: dict[str, list[str]] = {}  # the ids that `leave_out` kept from each benchmark's scores


class Comparison(Score):
    """A variant's mean over its seeds. `difference` is from the baseline, and `gain` from the model before training."""

    variant: str
    tokens: int
    seeds: int
    spread: float | None  # the standard deviation over seeds
    difference: float | None
    difference_low: float | None
    difference_high: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None


class Verdict(BaseModel):
    """Which variant is best by one metric of one benchmark, if the runs can tell."""

    benchmark: str
    metric: str
    best: str  # by its mean
    wins: bool  # whether it is clearly better than every variant that was trained differently
    rivals: list[str]  # those that it is not clearly better than
    text: str


class Ablation(BaseModel):
    baseline: str
    scores: list[Comparison]  # of the group `all`
    verdicts: list[Verdict] = []
    kept: dict[str, dict[str, int]] = {}  # rows, by variant and curation step
    same_as: dict[str, str] = {}  # a variant that keeps the rows of an earlier one, and so shares its runs


class Part(BaseModel):
    """A run of another flow that an ablation or a pipeline is made of."""

    name: str
    flow: str
    output: str  # absolute, or relative to OUTPUT
    version: str

    @property
    def is_inside(self) -> bool:
        return not re.match(r"/|\w+://", self.output)


class Manifest(BaseModel):
    format: int = FORMAT
    flow: str
    version: str
    created: str
    source: str
    settings: dict[str, Any]
    overrides: dict[str, Any] | None = None  # those not at their defaults; release 0.1.0 did not record them
    working_directory: str | None = None  # from which relative paths in the settings start
    commits: dict[str, str] = {}  # that each hf:// address in the settings named; `source` holds its own
    stages: list[Stage]
    tables: dict[str, Table]
    rules: list[StoredRule] | None = None  # release 0.1.0 did not record them
    plugin_key: str | None = None  # a hash of the plugins' code that the rows depend on
    work: Work
    report: str
    warnings: list[str] = []
    usage: list[Usage] = []  # behind this version, whichever run paid for it
    estimate: Estimate | None = None
    gates: list[Scoring] = []
    training: Training | None = None
    evaluation: Evaluation | None = None
    base_evaluation: Evaluation | None = None  # of a pipeline's model before training
    ablation: Ablation | None = None
    parts: list[Part] = []

    @model_validator(mode="after")
    def _fill_in_traits(self) -> Self:
        for name, table in self.tables.items():
            if "traits" not in table.model_fields_set:
                table.traits = released_traits(self.flow, name)
        return self

    @property
    def traits(self) -> dict[str, TableTraits]:
        return {name: table.traits for name, table in self.tables.items()}

    @property
    def is_benchmark(self) -> bool:
        return any(table.traits.test_only for table in self.tables.values())

    def score_before_training(self, score: Score) -> Score | None:
        """The base model's counterpart of one of a pipeline's scores."""
        key = attrgetter("benchmark", "group", "metric")
        scores = self.base_evaluation.scores if self.base_evaluation else []
        return next((before for before in scores if key(before) == key(score)), None)

    @property
    def is_trial(self) -> bool:
        return self.settings.get("limit") is not None
