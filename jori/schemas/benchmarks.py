"""How a benchmark is named, to score a model on it or to keep it out of training data."""

from typing import Literal

from pydantic import ConfigDict, Field

from jori.schemas.base import Settings

Layout = Literal[
    "pdf",
    "twins",
    "loss",
    "mmlongbench-doc",
    "slidevqa",
    "choice",
    "mmmu",
    "muirbench",
    "vlmevalkit",
    "mmstar",
    "ai2d",
    "vstar",
    "k-viscuit",
    "k-choice",
    "short",
    "chartqa",
    "docvqa",
    "infovqa",
    "mp-docvqa",
    "textvqa",
    "ocrbench",
    "yes-no",
    "mm-niah",
    "open",
    "mm-vet",
    "llava-bench",
    "charxiv",
    "mia-bench",
    "koffvqa",
    "screenspot-v2",
    "screenspot-pro",
    "osworld-g",
    "mmbench-gui",
    "ui-vision",
    "ui-vision-layout",
]
Space = Literal["0-1", "0-100", "0-1000", "pixels", "stated-size"]
BoxForm = Literal["xyxy", "xywh"]
Language = Literal["ko", "ja", "zh"]


class BenchmarkColumns(Settings):
    """Your names for a benchmark's fields. A dot reaches into an object."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str | None = Field(None, min_length=1, description="The item's id.")
    question: str | None = Field(None, min_length=1, description="The question, or a GUI benchmark's instruction.")
    answer: str | None = Field(None, min_length=1, description="The answer, or a list of right answers.")
    options: str | list[str] | None = Field(None, description="The list of options, or one field per option.")
    image: str | list[str] | None = Field(None, description="The image or the list of images, or one field per image.")
    context: str | None = Field(None, min_length=1, description="A passage or hint that is asked before the question.")
    category: str | None = Field(None, min_length=1, description="What the scores are grouped by.")
    bbox: str | None = Field(None, min_length=1, description="The target's box, in a GUI benchmark.")


def _is_unset(value: object) -> bool:
    """Such a setting is left out of dumps, so it leaves the ids of versions from before it existed as they are."""
    return value in (None, BenchmarkColumns())


class Benchmark(Settings):
    """One source of benchmarks."""

    source: str = Field(description="A file, folder or glob, or a jori OUTPUT; local or remote.")
    name: str | None = Field(None, min_length=1, description="Its name in the scores; null names it by its layout.")
    layout: Layout | None = Field(None, description="How to read it; null goes by its fields.")
    image_root: str | None = Field(None, description="The folder of its images or PDFs; null looks beside its files.")
    space: Space | None = Field(None, description="What the numbers of its boxes count; null goes by each file.")
    box: BoxForm | None = Field(None, description="How it writes a box; null goes by each file.")
    columns: BenchmarkColumns = Field(BenchmarkColumns(), exclude_if=_is_unset)
    first_option: int | None = Field(
        None,
        ge=0,
        le=1,
        exclude_if=_is_unset,
        description="Where an answer is an option's number: 0 or 1 for the first.",
    )
    translate: Language | None = Field(
        None, exclude_if=_is_unset, description="Ask a GUI benchmark's instructions in this language."
    )
    translations: str | None = Field(
        None,
        exclude_if=_is_unset,
        description="An evaluate OUTPUT, or a table of `original` and `translation`, to reuse.",
    )


def source_of(benchmark: Benchmark | str) -> str:
    return benchmark if isinstance(benchmark, str) else benchmark.source
