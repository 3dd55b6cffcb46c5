"""Settings of the gui flow."""

from typing import Literal

from pydantic import Field

from jori.schemas.base import Settings
from jori.schemas.benchmarks import BoxForm
from jori.schemas.models import Role
from jori.schemas.recipe import ModelRecipeSettings, RecipeModels

Profile = Literal["ui-venus", "ui-venus-72b", "gta1", "qwen3-vl"]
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


class Dataset(Settings):
    """How to read the source."""

    name: str | None = Field(None, description="Its name in the tables and the report; null makes each file one.")
    files: str | None = Field(None, description="Its annotations: a file, folder or glob below the source.")
    layout: Literal["auto", "jori", "aguvis", "jedi", "gta1", "scalecua", "groundcua"] = Field(
        "auto", description="The layout of its rows."
    )
    image_root: str | None = Field(
        None, description="Folder that image paths resolve under: absolute, or relative to the source's folder."
    )
    space: Literal["0-1", "0-100", "0-1000", "pixels", "stated-size", "resized"] | None = Field(
        None, description="What its coordinates count; null is the layout's own."
    )
    max_pixels: int = Field(2_116_800, ge=3136, description="For the space resized: the largest area after resizing.")
    box: BoxForm | None = Field(None, description="How it writes a box; null is the layout's own.")
    domain: Domain | None = Field(None, description="Its domain; null goes by each row, or else by its name.")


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
