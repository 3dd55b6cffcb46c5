"""Settings of the reasoning flow."""

from typing import ClassVar, Literal

from pydantic import Field

from jori.schemas.base import Settings
from jori.schemas.models import Role
from jori.schemas.recipe import ModelRecipeSettings, RecipeModels


class ReasoningModels(RecipeModels):
    """The writer and the thinker read the caption, and the others see the image. `default` fills all."""

    CHECKING: ClassVar[tuple[str, ...]] = ("judge",)

    captioner: Role = Role()
    writer: Role = Role()
    verifier: Role = Role()
    solver: Role = Role()
    thinker: Role = Role()

    def section_of(self, role: str) -> str:
        """Unless a verifier is named, the strongest model that is known to see images checks the answers."""
        if role != "verifier" or self.verifier.url or self.verifier.name:
            return role
        return "captioner" if self.captioner.url or self.default.url else "solver"


class PhotoSettings(Settings):
    """The images."""

    root: str | None = Field(None, description="Folder that image paths resolve under; null looks beside the source.")
    longest_side: int = Field(1024, ge=64, le=4096, description="Larger images are shrunk to this for the models.")


class CaptionSettings(Settings):
    """The dense caption, which stands in for the image wherever a model reads only text."""

    min_chars: int = Field(300, ge=1, description="A given caption shorter than this is made anew by the captioner.")
    max_tokens: int = Field(1024, ge=16, le=65_536, description="Longest reply of the captioner.")


class DetectorSettings(Settings):
    """The transformers model that finds objects where none are given."""

    name: str = Field("facebook/detr-resnet-50", description="Its name on the Hugging Face Hub, or its folder.")
    revision: str | None = Field(None, description="Its branch, tag or commit.")
    labels: list[str] = Field(
        [], description="What to look for. Without any, the captioner names objects for an open-vocabulary model."
    )
    min_score: float | None = Field(
        None, ge=0.05, le=1, description="Lowest confidence; null is 0.7, or 0.1 for OWL and 0.3 for Grounding DINO."
    )
    actors: int = Field(1, ge=1, le=256, description="Copies that run at once.")


class EmbedderSettings(Settings):
    """The sentence model that finds near-duplicate questions."""

    name: str = Field(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", description="Its name on the Hub, or its folder."
    )
    revision: str | None = Field(None, description="Its branch, tag or commit.")
    actors: int = Field(1, ge=1, le=256, description="Copies that run at once.")


class ObjectSettings(Settings):
    """The objects that questions are about."""

    per_image: int = Field(5, ge=1, le=50, description="Most objects of an image; different tags come first.")
    min_area: float = Field(0.002, ge=0, le=1, description="Smallest box, as a share of the image.")


class QuestionSettings(Settings):
    """Multiple-choice questions about one object."""

    per_object: int = Field(2, ge=1, le=10, description="Questions about each object.")
    max_tokens: int = Field(2048, ge=16, le=65_536, description="Longest reply of the writer.")


class DuplicateSettings(Settings):
    """Near-duplicates among the questions on one image."""

    max_similarity: float | None = Field(
        0.9, ge=0, le=1, description="A question goes if its embedding is closer than this to an earlier one's."
    )
    near_copies: bool = Field(False, description="Of the photos that are resized or re-encoded copies, use only one.")


class BlindSettings(Settings):
    """The writer tries each problem with neither the image nor the caption."""

    checks: int = Field(3, ge=0, le=32, description="Tries per problem, each with the options in another order.")
    max_solve_rate: float = Field(0.5, ge=0, le=1, description="A problem goes if more of those tries are right.")


class VerifySettings(Settings):
    """The verifier solves each problem from the image, without its answer or the caption."""

    checks: int = Field(1, ge=0, le=32, description="Tries per problem, each with the options in another order.")
    min_agreement: float = Field(0.6, ge=0, le=1, description="Lowest share of those that must agree with its answer.")


class ComposeSettings(Settings):
    """Multi-hop problems: chains in which the answer to one question picks out what the next is about."""

    per_image: int = Field(2, ge=0, le=20, description="Most composed problems of an image.")
    parts: int = Field(3, ge=2, le=8, description="Most known questions among the steps of one.")
    checks: int = Field(3, ge=1, le=32, description="Times that it is solved again from the caption.")
    min_agreement: float = Field(0.6, ge=0, le=1, description="Lowest share of those that must agree with its answer.")


class RolloutSettings(Settings):
    """The solver's short chains of thought, from the image alone."""

    count: int = Field(8, ge=1, le=64, description="Rollouts per problem.")
    temperature: float = Field(0.7, gt=0, le=2, description="The solver's temperature.")
    max_tokens: int = Field(1024, ge=16, le=65_536, description="Longest rollout.")
    max_solve_rate: float | None = Field(
        None, ge=0, le=1, description="A problem goes, with its traces, if it is solved more often."
    )


class TraceSettings(Settings):
    """Long chains of thought: the thinker continues a short one from a cue."""

    per_problem: int = Field(2, ge=1, le=64, description="Short chains to continue, wrong and right by turns.")
    temperature: float = Field(0.6, ge=0, le=2, description="The thinker's temperature.")
    max_tokens: int = Field(4096, ge=16, le=131_072, description="Longest continuation.")
    judge_leaks: bool = Field(True, description="The writer reads each trace for signs that a caption was read.")
    min_length_ratio: float = Field(1.5, gt=1, description="How much longer a right reply must be to lose a pair.")


class MeasureSettings(Settings):
    """The report's measures that cost model calls."""

    images: int = Field(100, ge=0, le=10_000, description="About how many images they are taken on.")


class ReasoningSettings(ModelRecipeSettings):
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the samples, the compositions and the options' order.")
    models: ReasoningModels = ReasoningModels()
    language: Literal["auto", "ko", "en"] = Field(
        "auto", description="Of the questions and traces; auto is that of the given caption, or else English."
    )
    images: PhotoSettings = PhotoSettings()
    caption: CaptionSettings = CaptionSettings()
    detector: DetectorSettings = DetectorSettings()
    objects: ObjectSettings = ObjectSettings()
    questions: QuestionSettings = QuestionSettings()
    embedder: EmbedderSettings = EmbedderSettings()
    dedup: DuplicateSettings = DuplicateSettings()
    blind: BlindSettings = BlindSettings()
    compose: ComposeSettings = ComposeSettings()
    verify: VerifySettings = VerifySettings()
    rollouts: RolloutSettings = RolloutSettings()
    traces: TraceSettings = TraceSettings()
    measures: MeasureSettings = MeasureSettings()
