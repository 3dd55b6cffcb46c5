"""Settings of the evaluate flow."""

from typing import Annotated, Literal

from pydantic import Field

from jori.schemas.base import Settings
from jori.schemas.benchmarks import Benchmark, BenchmarkColumns, BoxForm, Language, Layout, Space
from jori.schemas.gui import Profile
from jori.schemas.models import ModelFlowSettings, Models, Role


class PointingSettings(Settings):
    """How a model that jori did not train gives places on a screen."""

    coordinates: Literal["qwen3-vl", "qwen2.5-vl", "0-1"] | None = Field(
        None, description="Thousandths, pixels of the resized image, or fractions; null goes by the model."
    )
    profile: Profile | None = Field(None, description="In place of coordinates: ask as the gui flow asks a verifier.")


class PageSettings(Settings):
    """Benchmarks of whole documents."""

    longest_side: int = Field(1600, ge=256, le=4096, description="Pixels along the longer side of a PDF's page.")
    most: int | None = Field(None, ge=1, description="Show only this many of a PDF's first pages; null shows all.")
    unreviewed: bool = Field(False, description="For jori's PDF benchmark: also score the items that await review.")


class LossSettings(Settings):
    """The rows that the metric `loss` is taken on."""

    share: float | None = Field(None, gt=0, le=1, description="Share that is held out; null is the checkpoint's own.")
    seed: int | None = Field(None, ge=0, lt=2**63, description="Seed of the split; null is the checkpoint's own.")
    by: Literal["content", "path"] = Field(
        "content", description="What decides a row's side; path gives the rows that a training by jori 0.1.0 held out."
    )
    rows: int = Field(1000, ge=1, description="Most rows to measure.")


class EvaluateModels(Models):
    """`default` is the model to score. `judge` rates open answers, and `translator` translates instructions.

    `extractor`, if set, takes short answers from MMLongBench-Doc's replies, and options from unclear ones in a TSV.
    """

    CHECKING = ("judge", "translator")  # the model that is scored never takes these roles unless it is named twice

    extractor: Role = Role()
    judge: Role = Role()
    translator: Role = Role()


class EvaluateSettings(ModelFlowSettings):
    """Scores a checkpoint, a model name or a server on benchmark files."""

    limit: int | None = Field(None, ge=1, description="Score a seeded sample of this many items of each benchmark.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of that sample, and of the bootstrap.")
    layout: Layout | None = Field(None, description="How to read --source; null goes by its fields.")
    image_root: str | None = Field(None, description="The folder of --source's images or PDFs; null looks beside it.")
    space: Space | None = Field(None, description="What the numbers of --source's boxes count; null goes by each file.")
    box: BoxForm | None = Field(None, description="How --source writes a box; null goes by each file.")
    columns: BenchmarkColumns = BenchmarkColumns()
    first_option: int | None = Field(
        None, ge=0, le=1, description="Where an answer of --source is an option's number: 0 or 1 for the first."
    )
    translate: Language | None = Field(None, description="Ask --source, a GUI benchmark, in this language.")
    translations: str | None = Field(
        None, description="An evaluate OUTPUT, or a table of `original` and `translation`, to reuse for --source."
    )
    benchmarks: list[Benchmark] = Field(
        [], description="Further sources, each with source, and optionally a name and the settings above for --source."
    )
    max_judge_failures: float = Field(
        0.05, ge=0, lt=1, description="The share of a benchmark's items that the judge may leave without a verdict."
    )
    leave_out: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(
        [], description="Items that are neither asked nor scored, each as ID or BENCHMARK:ID. The report lists them."
    )
    max_tokens: int | None = Field(
        None, ge=1, le=1_000_000, description="Most tokens of a reply; null is 1,024, or fewer for a place on a screen."
    )
    score_cut_off: bool = Field(
        False, description="Read a reply that max_tokens cut off, instead of counting it wrong."
    )
    max_pixels: int | None = Field(
        None, ge=3136, description="Shrink larger images to this area; null leaves it to the model's own limit."
    )
    trained_on: list[str] = Field(
        [], description="OUTPUTs or conversation files to search for overlap, besides those that a checkpoint names."
    )
    near_copies: bool = Field(
        True, description="Also count resized and re-encoded images as overlap, which decodes every training image."
    )
    prompts: str | None = Field(None, description="A folder of prompt files that replace jori's of the same name.")
    gui: PointingSettings = PointingSettings()
    pages: PageSettings = PageSettings()
    held_out: LossSettings = LossSettings()
    models: EvaluateModels = EvaluateModels()
