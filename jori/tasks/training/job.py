"""What a launcher hands the training processes, and what they hand back."""

from collections import Counter

from pydantic import BaseModel

from jori.schemas.train import TrainSettings
from jori.tasks.training.data.datasets import Dataset
from jori.tasks.training.data.plan import Plan


class ModelFiles(BaseModel):
    """A Hub name with its revision, or a folder, local or s3://."""

    name: str
    revision: str | None = None
    stamp: str | None = None  # of a folder's files


class Job(BaseModel):
    output: str
    version: str
    source: str | None = None  # as the command named it
    settings: TrainSettings
    model: ModelFiles
    plan: Plan
    revision: int = 1  # of the trainer; stored jobs that do not say are of the first
    earlier_datasets: list[Dataset] = []  # that `model` was trained on

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.plan.stages)

    @property
    def checkpoint_folder(self) -> str:
        return f"{self.output}/checkpoints/{self.version}"

    @property
    def places(self) -> list[str]:
        """What every rank reads."""
        data = [place for dataset in self.plan.datasets for place in (dataset.source, dataset.image_root)]
        return data + [self.model.name] * bool(self.model.stamp)

    @property
    def board(self) -> str:
        """The folder of its TensorBoard logs, relative to OUTPUT."""
        return f"versions/{self.version}/tensorboard"


class StepRow(BaseModel):
    """A stage also has one before its first step, with the held-out figures alone."""

    step: int
    stage: int
    loss: float | None = None
    grad_norm: float | None = None
    tokens: int | None = None
    learning_rate: float | None = None
    seconds: float | None = None
    margin: float | None = None  # DPO: beta times how much more the chosen reply has gained than the rejected one
    accuracy: float | None = None  # DPO: the share of pairs whose margin is positive; GRPO: of replies that are right
    reward: float | None = None
    reply_tokens: float | None = None
    kl: float | None = None
    held_out_loss: float | None = None
    held_out_margin: float | None = None
    held_out_accuracy: float | None = None
    held_out_reward: float | None = None

    @property
    def held_out(self) -> dict[str, float]:
        return {name: value for name, value in self if name.startswith("held_out_") and value is not None}


class Progress(BaseModel):
    step: int = 0
    steps: list[StepRow] = []
    skipped: Counter[str] = Counter()
    samples: int = 0  # the rows read, with the skipped ones
    samples_with_images: int = 0
    read_ahead: dict[int, int] = {}  # by stage, the rows read that still wait for a pack
    shortened: int = 0  # conversations that lost their last exchanges
    causes: list[str] = []  # the first few reasons why rows were unfit
