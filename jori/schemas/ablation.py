"""Settings of the ablation flow."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, JsonValue

from jori.schemas.base import FlowSettings
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.train import TrainSettings


class AblationSettings(FlowSettings):
    """Trains and scores variants of one run, and compares them with the first."""

    # What does matter about these goes into a version's id by way of the versions that they make.
    OPERATIONAL: ClassVar[dict[str, Any]] = FlowSettings.OPERATIONAL | {"train": True, "evaluate": True}

    variants: dict[str, dict[str, JsonValue]] = Field(
        {}, description="By name, the settings of `train` in which each variant differs from it."
    )
    grid: dict[str, JsonValue] = Field(
        {}, description="For settings of `train`, a list of values, or values by name. Each combination is a variant."
    )
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(
        [], max_length=100, description="Each variant is trained with each; empty is train.seed alone."
    )
    equal_tokens: bool = Field(True, description="Scale each variant's steps, so that it sees the first one's tokens.")
    train: TrainSettings = TrainSettings()
    evaluate: EvaluateSettings = EvaluateSettings()

    @property
    def all_seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seeds)) or [self.train.seed]
