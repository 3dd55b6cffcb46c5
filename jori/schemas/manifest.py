"""manifest.json. Its paths are relative to OUTPUT."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1


class Stage(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str
    unit: str
    entered: int = Field(alias="in")
    rejected: int
    reasons: dict[str, int]


class Table(BaseModel):
    rows: int
    files: list[str]


class Work(BaseModel):
    measured: int = 0
    model_calls: int = 0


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


class Ablation(BaseModel):
    baseline: str
    scores: list[Comparison]  # of the group `all`


class Part(BaseModel):
    """A run of another flow that an ablation or a pipeline is made of."""

    name: str
    flow: str
    output: str  # absolute, or relative to OUTPUT
    version: str

    @property
    def is_inside(self) -> bool:
        return not self.output.startswith(("/", "s3://"))


class Manifest(BaseModel):
    format: int = FORMAT
    flow: str
    version: str
    created: str
    source: str
    settings: dict[str, Any]
    overrides: dict[str, Any] | None = None  # those not at their defaults; release 0.1.0 did not record them
    working_directory: str | None = None  # from which relative paths in the settings start
    stages: list[Stage]
    tables: dict[str, Table]
    work: Work
    report: str
    warnings: list[str] = []
    usage: list[Usage] = []  # behind this version, whichever run paid for it
    estimate: Estimate | None = None
    gates: list[Scoring] = []
    training: Training | None = None
    evaluation: Evaluation | None = None
    ablation: Ablation | None = None
    parts: list[Part] = []

    @property
    def is_trial(self) -> bool:
        return self.settings.get("limit") is not None
