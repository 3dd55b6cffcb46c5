"""Settings of the gui flow."""

from typing import Literal, Self

from pydantic import Field, model_validator

from jori.schemas.base import Settings
from jori.schemas.benchmarks import BoxForm
from jori.schemas.clean import CleanPiiSettings
from jori.schemas.models import Role
from jori.schemas.recipe import ModelRecipeSettings, Names, RecipeModels

Profile = Literal["ui-venus", "ui-venus-72b", "gta1", "qwen3-vl"]
Layout = Literal[
    "auto",
    "jori",
    "aguvis",
    "jedi",
    "gta1",
    "scalecua",
    "groundcua",
    "agentnet",
    "androidcontrol",
    "aitz",
    "gui-odyssey",
    "os-atlas",
]
Domain = Literal["mobile", "desktop", "web"]


class Verifier(Role):
    """A grounding model, or its predictions."""

    profile: Profile | None = Field(None, description="Its prompt, reply and frame; null goes by the model's name.")
    predictions: str | None = Field(None, description="A file, folder or glob of its predictions, in place of a url.")


class GuiModels(RecipeModels):
    """Two verifiers, and the writer that translates. `default` fills `first` and `writer`."""

    first: Verifier = Verifier()
    second: Verifier = Verifier()
    writer: Role = Role()


class GuiColumns(Settings):
    """The source's names for the fields of jori's own layout. Null keeps jori's, and a dot reaches into an object."""

    id: str | None = Field(None, description="The row's id.")
    image: str | None = Field(None, description="The path of the screenshot.")
    instruction: str | None = Field(None, description="What to find, or what this step does.")
    point: Names = Field([], description="The point: one field, or two for x and y.")
    box: Names = Field([], description="The box: one field, or four.")
    action: str | None = Field(None, description="The action: calls, a name, or an object with `action_type`.")
    task: str | None = Field(None, description="Whether the row is for grounding, action or referring.")
    domain: str | None = Field(None, description="The row's platform.")
    image_size: Names = Field([], description="The size that its pixels refer to: one field, or width and height.")
    episode: str | None = Field(None, description="The id of the step's episode.")
    step: str | None = Field(None, description="The step's number, by which other rows become its history.")
    goal: str | None = Field(None, description="What the whole episode is to achieve.")
    history: str | None = Field(None, description="The steps before this one.")
    thought: str | None = Field(None, description="The reasoning that leads to the action.")
    steps: str | None = Field(None, description="The list of steps, where a row is a whole episode.")


class Dataset(Settings):
    """How to read the source."""

    name: str | None = Field(None, description="Its name in the tables and the report; null makes each file one.")
    files: str | None = Field(None, description="Its annotations: a file, folder or glob below the source.")
    layout: Layout = Field("auto", description="The layout of its rows.")
    columns: GuiColumns = GuiColumns()
    image_root: str | None = Field(
        None, description="Folder that image paths resolve under: absolute, or relative to the source's folder."
    )
    space: Literal["0-1", "0-100", "0-1000", "pixels", "stated-size", "resized"] | None = Field(
        None, description="What its coordinates count; null is the layout's own."
    )
    max_pixels: int = Field(2_116_800, ge=3136, description="For the space resized: the largest area after resizing.")
    box: BoxForm | None = Field(None, description="How it writes a box; null is the layout's own.")
    domain: Domain | None = Field(None, description="Its domain; null goes by each row, or else by its name.")

    @model_validator(mode="after")
    def _maps_to_own_layout(self) -> Self:
        if self.columns != GuiColumns() and self.layout not in ("auto", "jori"):
            raise ValueError(f"columns maps a table to jori's own layout, so it does not go with layout={self.layout}")
        return self


class ScreenshotSettings(Settings):
    """The first stage: screens with next to nothing on them."""

    min_std: float | None = Field(4, ge=0, le=128, description="Lowest standard deviation of the grey values.")
    min_entropy: float | None = Field(0.01, ge=0, le=8, description="Lowest entropy of the grey values, in bits.")


class RepeatSettings(Settings):
    """Samples that several datasets share."""

    near_copies: bool = Field(
        False, description="Keep one of the samples with the same instruction and label on copies of a screenshot."
    )


class CrossCheckSettings(Settings):
    """The second stage: two verifiers against the label."""

    enabled: bool = Field(True, description="False runs the first stage alone.")
    distance: float = Field(0.05, gt=0, le=1, description="Near means within this, on axes of 0 to 1, or in the box.")
    classify_all: bool = Field(False, description="Ask the second verifier even where it cannot change the outcome.")
    keep_b: bool = Field(False, description="Keep type B too, where the verifiers agree on another place.")
    min_near_share: float | None = Field(
        0.3, gt=0, le=1, description="Stop if a verifier is near on less than this of 200 samples of a dataset."
    )


class BalanceSettings(Settings):
    """Thinning the larger domains."""

    enabled: bool = Field(False, description="Drop samples until the domains that occur stand in these ratios.")
    mobile: float = Field(1, ge=0, description="The weight of mobile screens.")
    desktop: float = Field(1, ge=0, description="The weight of desktop screens.")
    web: float = Field(1, ge=0, description="The weight of web pages.")


class TranslateSettings(Settings):
    """Korean instructions, by the writer."""

    share: float = Field(0, ge=0, le=1, description="Share of the kept samples to translate.")


class PlanningSettings(Settings):
    """The steps of episodes."""

    max_history: int = Field(30, ge=1, le=1000, description="The most previous steps that a sample has: the latest.")


class GuiPiiSettings(CleanPiiSettings):
    """Masking of personal data in goals, previous steps and thoughts, and in all of the table `planning`."""


class GuiSettings(ModelRecipeSettings):
    shard_mb: float = Field(8, ge=0.001, le=256, description="Uncompressed MB of a source file that one task takes.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds every choice of samples.")
    models: GuiModels = GuiModels()
    dataset: Dataset = Dataset()
    datasets: list[Dataset] = Field(
        [], description="Several datasets, each with `files` and what differs from dataset."
    )
    dedup: RepeatSettings = RepeatSettings()
    screenshot: ScreenshotSettings = ScreenshotSettings()
    cross_check: CrossCheckSettings = CrossCheckSettings()
    balance: BalanceSettings = BalanceSettings()
    translate: TranslateSettings = TranslateSettings()
    planning: PlanningSettings = PlanningSettings()
    pii: GuiPiiSettings = GuiPiiSettings()
