"""Settings of the train flow."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from jori.schemas.base import FlowSettings, Settings
from jori.schemas.models import KeyVariable, Url

Method = Literal["sft", "dpo", "grpo"]


class Ingredient(Settings):
    """One table or file of training data."""

    source: str = Field(description="A jori OUTPUT, or a file, folder or glob of conversations.")
    table: str | None = Field(None, description="For a jori OUTPUT: the table; null is the one for the method.")
    version: str | None = Field(
        None, pattern="^[0-9a-f]{16}$", description="For a jori OUTPUT: the version; null is the current one."
    )
    share: float = Field(1, gt=0, description="Its share of the tokens, relative to the others'.")
    context: Literal["chunk", "document"] = Field("chunk", description="For PDF questions: the pages that are shown.")
    fraction: float = Field(1, gt=0, le=1, description="Use only this seeded part of its rows.")
    image_root: str | None = Field(None, description="For conversation files: the folder of their images.")


class TrainingStage(Settings):
    """A stretch of training. What it leaves null is as in the whole run."""

    method: Method | None = Field(None, description="What it optimises.")
    steps: int | None = Field(None, ge=1, description="Optimiser steps.")
    max_length: int | None = Field(None, ge=8, le=1 << 20, description="Tokens in a pack.")
    learning_rate: float | None = Field(None, gt=0, description="Its peak learning rate.")
    mixture: list[Ingredient] | None = Field(None, min_length=1, description="Its data.")


class ParallelSettings(Settings):
    """The mesh of data × sequence processes, each with a GPU if there are any."""

    data: int | None = Field(None, ge=1, le=4096, description="Groups that read different packs; null fills the GPUs.")
    sequence: int = Field(1, ge=1, le=256, description="Processes that share each pack.")


class OptimiserSettings(Settings):
    """AdamW, with a linear warm-up and a cosine decay in each stage."""

    learning_rate: float = Field(1e-5, gt=0, description="The peak learning rate.")
    vision_factor: float = Field(1, gt=0, description="The vision tower's learning rate, as a multiple of that.")
    warmup_share: float = Field(0.03, ge=0, le=1, description="Share of a stage's steps spent warming up.")
    final_factor: float = Field(0.1, ge=0, le=1, description="The last step's rate, as a multiple of the peak.")
    weight_decay: float = Field(0.01, ge=0, description="For matrices; norms and biases get none.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the gradient's mean.")
    beta2: float = Field(0.95, ge=0, lt=1, description="Decay of its square's mean.")
    max_grad_norm: float | None = Field(1, gt=0, description="Larger gradients are scaled down to this.")


class LoraSettings(Settings):
    """Low-rank adapters on the language model's layers, in place of training those."""

    rank: int | None = Field(None, ge=1, le=1024, description="Null trains the weights themselves.")
    alpha: float | None = Field(None, gt=0, description="Null is twice the rank.")


class TrainingImages(Settings):
    """How large the model sees images."""

    max_pixels: int | None = Field(
        None, ge=784, description="Larger images are shrunk to this area; null is the processor's own limit."
    )


class HeldOutSettings(Settings):
    """Rows that are never trained on. Those of one document, screenshot or twin pair stay together."""

    share: float = Field(0.02, ge=0, lt=1, description="Share of the rows.")
    packs: int = Field(16, ge=1, le=10_000, description="Most packs of them that the loss is measured on.")
    every: int = Field(100, ge=1, description="Steps between measurements, besides a stage's start and end.")
    seed: int | None = Field(None, ge=0, lt=2**32, description="Chooses the rows; null is the run's seed.")


class DpoSettings(Settings):
    """For method=dpo. The reference is the model as its stage begins."""

    beta: float = Field(0.1, gt=0, description="The larger, the nearer the model stays to the reference.")
    sft_weight: float = Field(0, ge=0, description="Adds the chosen replies' mean token loss, times this.")


class Rewards(Settings):
    """A reply's reward is the sum of those that it earns."""

    correctness: float = Field(1, ge=0, description="For the right option or answer.")
    format: float = Field(0.1, ge=0, description="For an answer that can be read, in the tags that were asked for.")
    click: float = Field(1, ge=0, description="For a point inside the target's box.")
    distance: float = Field(0.05, gt=0, le=1, description="How near a click must be to a target that is a point.")


class GrpoSettings(Settings):
    """For method=grpo. Each step samples from the weights as they are, and updates them once."""

    problems: int = Field(32, ge=1, le=65_536, description="Problems in an optimiser step, over all processes.")
    samples: int = Field(8, ge=2, le=1024, description="Replies to each.")
    temperature: float = Field(1, gt=0, le=4, description="At which they are sampled.")
    max_tokens: int = Field(1024, ge=1, description="A reply that is not over by then earns nothing.")
    beta: float = Field(0, ge=0, description="Weight of the KL divergence from `model`, of which it keeps a copy.")
    average: Literal["token", "sample"] = Field("token", description="Whether tokens or replies weigh the same.")
    at_once: int = Field(64, ge=1, le=4096, description="Replies that a process samples or asks for together.")
    url: Url = Field(None, description="vLLM servers to sample from, such as http://host:8000; null is in process.")
    api_key_env: KeyVariable = Field(None, description="Name of the environment variable that holds their API key.")
    weights: str | None = Field(
        None, description="A local folder that they share with the first process; null is under a local OUTPUT."
    )
    rewards: Rewards = Rewards()


class CheckpointSettings(Settings):
    """What a stopped run resumes from."""

    every: int = Field(200, ge=1, description="Steps between checkpoints.")
    keep: int = Field(2, ge=1, description="How many of the latest stay.")


class TrackingSettings(Settings):
    """Where the metrics go, besides OUTPUT and TensorBoard. Servers and keys come from the environment."""

    to: Literal["wandb", "mlflow"] | None = Field(None, description="Weights & Biases or MLflow; null is neither.")
    project: str = Field("jori", pattern=r"^[^\\#?%:]{1,128}$", description="The W&B project or the MLflow experiment.")
    name: str | None = Field(None, max_length=128, description="The run's name; null is OUTPUT's, with the version.")


class TrainSettings(FlowSettings):
    """Fine-tunes a vision-language model."""

    OPERATIONAL: ClassVar[dict[str, Any]] = (
        FlowSettings.OPERATIONAL
        | dict.fromkeys(("parallel", "checkpoints", "recompute", "compile", "max_skipped", "tracking"), True)
        | {"grpo": {"at_once", "url", "api_key_env", "weights"}}
        # The plan has each version, and another one with the same rows is no reason to train again.
        | {"mixture": {"__all__": {"version"}}, "stages": {"__all__": {"mixture": {"__all__": {"version"}}}}}
    )

    model: str | None = Field(None, description="An image-text model: a Hub name, a folder or a jori OUTPUT.")
    revision: str | None = Field(None, description="Its branch, tag or commit.")
    method: Method = Field("sft", description="Learn answers (sft), preferences (dpo) or from rewards (grpo).")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the order of the data, the held-out rows and LoRA.")
    steps: int = Field(1000, ge=1, description="Optimiser steps, in each stage.")
    max_length: int | None = Field(
        None, ge=8, le=1 << 20, description="Tokens in a pack; null is 4,096, or up to 32,768 if the rows need more."
    )
    max_skipped: float = Field(
        0.05, ge=0, le=1, description="The run stops if a larger share of the rows is too long or unfit."
    )
    packs_a_step: int = Field(8, ge=1, le=65_536, description="Packs in an optimiser step, over all processes.")
    mixture: list[Ingredient] = Field([], description="The data, in place of --source.")
    stages: list[TrainingStage] = Field([], description="Stages that follow each other; empty is one.")
    preset: Literal["long-context"] | None = Field(
        None, description="Two stages: 9K tokens with chunks; then 32K, whole PDFs to short data 3:7."
    )
    average: Literal["square", "token", "sample"] = Field(
        "square", description="In sft, a token of a sample with n learned ones weighs 1/√n, 1 or 1/n."
    )
    freeze: list[Literal["vision", "projector", "language"]] = Field([], description="Parts that are not trained.")
    precision: Literal["auto", "float32", "mixed", "bfloat16"] = Field(
        "auto",
        description="mixed keeps float32 weights and computes in bfloat16; bfloat16 rounds updates stochastically. "
        "auto is mixed if that fits, and float32 on processors without bfloat16.",
    )
    recompute: Literal["auto", "none", "lean", "full"] = Field(
        "auto", description="What each layer works out again to save memory; auto is as little as fits."
    )
    compile: bool | None = Field(
        None, description="Fuse norms, rotary and MLP with torch.compile; null is where it pays."
    )
    parallel: ParallelSettings = ParallelSettings()
    optimiser: OptimiserSettings = OptimiserSettings()
    dpo: DpoSettings = DpoSettings()
    grpo: GrpoSettings = GrpoSettings()
    lora: LoraSettings = LoraSettings()
    images: TrainingImages = TrainingImages()
    held_out: HeldOutSettings = HeldOutSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    tracking: TrackingSettings = TrackingSettings()
