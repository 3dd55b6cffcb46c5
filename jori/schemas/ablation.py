"""Settings of the ablation flow."""

from typing import Annotated

from pydantic import Field, JsonValue

from jori.schemas.pipeline import PipelineSettings


class AblationSettings(PipelineSettings):
    """Curates, trains and scores variants of one run, and compares them."""

    variants: dict[str, dict[str, JsonValue]] = Field(
        {}, description="By name, what each variant changes: settings of `train`, or curate.STEP.settings.NAME."
    )
    grid: dict[str, JsonValue] = Field(
        {}, description="For such settings, a list of values, or values by name. Each combination is a variant."
    )
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(
        [], max_length=100, description="Each variant is trained with each; empty is train.seed alone."
    )
    equal_tokens: bool = Field(True, description="Scale each variant's steps, so that it sees the first one's tokens.")

    @property
    def all_seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seeds)) or [self.train.seed]
