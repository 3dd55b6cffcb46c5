"""The settings that every recipe has, and those of the steps that recipes share."""

from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jori.schemas.base import Settings
from jori.schemas.benchmarks import Benchmark
from jori.schemas.models import ModelFlowSettings, Models, Role


class RecipeModels(Models):
    """The models by role. `judge` is the one that a plugin's signals ask, and `default` does not fill it."""

    judge: Role = Role()


def _as_names(names: Any) -> Any:
    """One name needs no list around it, and a file may be a Path."""
    listed = [names] if isinstance(names, str | PurePath) else names
    return (
        [str(name) if isinstance(name, PurePath) else name for name in listed] if isinstance(listed, list) else listed
    )


Names = Annotated[list[str], BeforeValidator(_as_names)]


class ExcludeSettings(Settings):
    """Keeping benchmarks out of training data."""

    benchmarks: Annotated[list[Benchmark | str], BeforeValidator(_as_names)] = Field(
        [],
        description="Files that evaluate reads, or OUTPUTs. A row goes if it has a near copy of one of their images.",
    )


class RecipeSettings(ModelFlowSettings):
    # The settings that act only on the rows of `kept`, in a version that is derived from the recipe's own.
    AFTER_KEPT: ClassVar[tuple[str, ...]] = ("plugins", "signals")

    plugins: Names = Field([], description="Python files or modules that define further signals, or a recipe.")
    signals: dict[str, dict[Literal["min", "max"], float | None]] = Field(
        {}, description="The bounds of signals such as a plugin's, as signals.NAME.min and signals.NAME.max."
    )
    models: RecipeModels = RecipeModels()
    exclude: ExcludeSettings = ExcludeSettings()

    @property
    def declared_signals(self) -> dict[str, dict[Literal["min", "max"], float | None]]:
        """The default bounds of each signal that `Recipe.signals` computes under these settings."""
        return {}


class ModelRecipeSettings(RecipeSettings):
    limit: int | None = Field(
        None, ge=1, description="Try the flow on this many records, and estimate what the whole source would take."
    )
    prompts: str | None = Field(None, description="A folder of prompt files that replace jori's of the same name.")


class ImageSettings(Settings):
    """Where the images are found."""

    root: str | None = Field(
        None, description="Folder that image paths resolve under and may not leave; null is the source's folder."
    )
    download: bool = Field(False, description="Fetch images given as http or https URLs.")
    download_timeout: float = Field(20, gt=0, le=600, description="Seconds that one download may take.")
    download_max_mb: float = Field(20, gt=0, le=64, description="Largest download.")
    allow_private_hosts: bool = Field(False, description="Also download from private and loopback addresses.")


class SampleSettings(ModelRecipeSettings):
    """The settings of a recipe that processes one sample at a time."""

    OPERATIONAL: ClassVar[dict[str, Any]] = RecipeSettings.OPERATIONAL | {"images": {"download_timeout"}}

    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the choice of records under limit.")
    images: ImageSettings = ImageSettings()


class DedupSettings(Settings):
    """Near-duplicate removal by MinHash, across all shards."""

    threshold: float | None = Field(
        0.8, ge=0.5, le=1, description="A row goes if it is at least this similar to a row that stays."
    )
    against: Names = Field([], description="Earlier OUTPUTs. A row also goes if it duplicates one that they kept.")

    @model_validator(mode="after")
    def _needs_a_threshold(self) -> Self:
        if self.against and self.threshold is None:
            raise ValueError("dedup.against needs a dedup.threshold")
        return self


class PiiTokens(Settings):
    """What stands in for each kind of personal data. A kind whose token is null is not masked."""

    resident: str | None = Field("[RESIDENT_NUMBER]", description="Resident registration numbers.")
    foreigner: str | None = Field("[FOREIGNER_NUMBER]", description="Foreigner registration numbers.")
    phone: str | None = Field("[PHONE]", description="Phone and fax numbers.")
    email: str | None = Field("[EMAIL]", description="E-mail addresses.")
    card: str | None = Field("[CARD]", description="Payment card numbers.")
    account: str | None = Field("[ACCOUNT]", description="Bank account numbers.")
    passport: str | None = Field("[PASSPORT]", description="Passport numbers.")
    licence: str | None = Field("[LICENCE]", description="Driving licence numbers.")
    ip: str | None = Field("[IP]", description="Public IP addresses.")
    address: str | None = Field("[ADDRESS]", description="Street addresses.")


class PiiSettings(Settings):
    """Masking of personal data, in everything that a run writes."""

    tokens: PiiTokens = PiiTokens()
