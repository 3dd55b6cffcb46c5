"""Settings of the pipeline flow."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, JsonValue

from jori.schemas.base import FlowSettings, Settings
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.models import Role
from jori.schemas.train import TrainSettings


class Step(Settings):
    """One run of a curation flow."""

    flow: str | None = Field(None, description="A curation flow, or a plugin's recipe. Null is the step's name.")
    source: str | None = Field(None, description="Its input. A relative one lies under --source, if that is given.")
    output: str | None = Field(None, description="Null is a folder with the step's name, in the pipeline's output.")
    settings: dict[str, JsonValue] = Field({}, description="As `jori settings FLOW` lists them.")


class PipelineSettings(FlowSettings):
    """Curates, trains on the result, and scores the model."""

    # What does matter goes into a version's id by way of the versions that its steps make.
    OPERATIONAL: ClassVar[dict[str, Any]] = FlowSettings.OPERATIONAL | dict.fromkeys(
        ("models", "curate", "train", "evaluate", "evaluate_base_model"), True
    )

    models: dict[str, Role] = Field({}, description="By role, the models of every step that has that role.")
    curate: dict[Annotated[str, Field(pattern=r"^\w[\w-]{0,63}$")], Step] = Field(
        {}, description="Steps by name. A name may stand for its output in train and in evaluate."
    )
    evaluate_base_model: bool = Field(
        False, description="Also score train.model on the same items, to show what the training changed."
    )
    train: TrainSettings = TrainSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
