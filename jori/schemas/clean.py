"""Settings of the clean recipe. A threshold of null turns its rule off."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jori.schemas.base import Settings
from jori.schemas.captions import CaptionColumns
from jori.schemas.models import Role
from jori.schemas.recipe import DedupSettings, ImageSettings, PiiSettings, RecipeModels, SampleSettings

Count = Annotated[int | None, Field(ge=0, le=10**9)]


def _without_image_marks(text: object) -> object:
    """Each row gets one mark per image, so any in the request are left out."""
    from jori.schemas.conversations import IMAGE_MARK  # it imports pyarrow, which checking the settings does not need

    return text.replace(IMAGE_MARK, "").strip() if isinstance(text, str) else text


Request = Annotated[str, BeforeValidator(_without_image_marks)]
SignalName = Annotated[str, Field(pattern="^[a-z][a-z0-9_]{0,63}$")]

MATCH = "image_text_match"
# Cosines differ in scale from model to model, so only a measured one has a default. See docs/performance.md.
MIN_MATCH = {"google/siglip2-base-patch16-224": 0.06, "google/siglip-base-patch16-224": 0.03}
RATINGS = {"correctness": 3, "relevance": 3, "image_dependence": None, "writing": None}  # with their default minima


class CleanImageSettings(ImageSettings):
    """Where the images are found, and which are usable. A row goes if any of its images is not."""

    min_side: Count = Field(28, description="Fewest pixels of an image's shorter side.")
    max_aspect: float | None = Field(
        50, ge=1, description="Highest ratio of the longer side to the shorter. Screenshots and text lines are long."
    )
    min_contrast: float | None = Field(
        0.03, ge=0, le=1, description="Lowest range of brightness, from 0 to 1. A blank image has none."
    )


class TextSettings(Settings):
    """Rules on a row's answers. A caption is an answer."""

    min_answer_chars: Count = Field(1, description="Fewest characters of the shortest answer, without its thinking.")
    max_looping_answers: Count = Field(0, description="Most answers that repeat a phrase over and over.")
    max_refusals: Count = Field(0, description="Most answers that decline, or say that no image can be seen.")
    max_file_names: Count = Field(0, description="Most answers that are only the name or address of an image file.")
    language: str | None = Field(
        None, pattern="^[a-z]{2,3}$", description="The wanted language, as fastText names it; null keeps all."
    )
    min_language_score: float | None = Field(0.3, ge=0, le=1, description="Lowest probability of that language.")


class Classifier(Settings):
    """An image classifier of the Hugging Face Hub, or one in a folder."""

    model: str = Field(description="The model's name or folder.")
    revision: str | None = Field(None, description="A commit of it; change it when the weights change.")
    labels: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = Field(
        [], description="The labels whose probabilities are added up. A model with one output needs none."
    )
    of_several: Literal["max", "min", "mean"] = Field("max", description="How a row's images give one score.")


class ScoreSettings(Settings):
    """Scores by models, for the rows that the other stages keep. Their bounds are signals.NAME.min and .max."""

    image_text_match: bool = Field(False, description="Score how well each caption matches its image.")
    match_model: str = Field(next(iter(MIN_MATCH)), description="The SigLIP or CLIP model that scores the match.")
    match_revision: str | None = Field(None, description="A commit of that model.")
    classifiers: dict[SignalName, Classifier] = Field(
        {}, description="Image classifiers by the name of their signal, each with a model and labels."
    )
    judge: bool = Field(False, description=f"Have models.judge rate each row from 1 to 5 on {', '.join(RATINGS)}.")

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if taken := self.classifiers.keys() & {MATCH, "judge", "rewrite", *RATINGS}:
            raise ValueError(f"a classifier cannot be named {min(taken)}")
        return self


class RewriteSettings(Settings):
    """Has models.writer rewrite the rows that stay. The column original_messages keeps what they said before."""

    prompt: str | None = Field(
        None, min_length=1, description="recaption, translate, or a prompt file of your own; null rewrites nothing."
    )
    turns: Literal["captions", "answers", "all"] | None = Field(
        None, description="What is rewritten; null is all turns for translate, and otherwise only captions."
    )
    language: str | None = Field(
        None, min_length=2, description="The language to write in, such as Korean; null keeps each row's own."
    )
    show_images: bool = Field(True, description="Send the row's images with each request.")
    max_tokens: int = Field(2048, ge=1, le=1_000_000, description="Most tokens of one rewritten text.")
    temperature: float = Field(0, ge=0, le=2, description="The writer's sampling temperature.")

    @model_validator(mode="after")
    def _translates_into_something(self) -> Self:
        if self.prompt == "translate" and not self.language:
            raise ValueError("rewrite.prompt=translate needs a rewrite.language")
        return self


class CleanPiiSettings(PiiSettings):
    """Masking of personal data, in everything that a run writes."""

    enabled: bool = Field(True, description="Mask it. Turn this off where answers must repeat what an image says.")

    @property
    def chosen_tokens(self) -> dict[str, str | None]:
        return {kind: token if self.enabled else None for kind, token in self.tokens}


class CleanModels(RecipeModels):
    """The models by role. `default` fills `writer`, which rewrites, but not `judge`, which rates."""

    writer: Role = Role()


class CleanSettings(SampleSettings):
    """Checks, deduplicates and masks a set of captions or conversations."""

    AFTER_KEPT: ClassVar[tuple[str, ...]] = (*SampleSettings.AFTER_KEPT, "scores", "rewrite", "prompts")

    columns: CaptionColumns = CaptionColumns()
    caption_prompt: Request | None = Field(
        None,
        min_length=1,
        description="The request that a caption answers in training; null asks for a description in its language.",
    )
    keep_test_rows: bool = Field(
        False, description="Keep the rows whose field `split` says test or val, in a source that also has train rows."
    )
    images: CleanImageSettings = CleanImageSettings()
    text: TextSettings = TextSettings()
    dedup: DedupSettings = DedupSettings()
    pii: CleanPiiSettings = CleanPiiSettings()
    scores: ScoreSettings = ScoreSettings()
    rewrite: RewriteSettings = RewriteSettings()
    models: CleanModels = CleanModels()

    @property
    def declared_signals(self) -> dict[str, dict[Literal["min", "max"], float | None]]:
        scores, minima = self.scores, dict[str, float | None]()
        if scores.image_text_match:
            minima[MATCH] = MIN_MATCH.get(scores.match_model)
        minima |= dict.fromkeys(scores.classifiers) | (RATINGS if scores.judge else {})
        return {name: {"min": minimum, "max": None} for name, minimum in minima.items()}
