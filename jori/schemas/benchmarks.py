"""How a benchmark is named, to score a model on it or to keep it out of training data."""

from typing import Literal

from pydantic import Field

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
    "screenspot-v2",
    "screenspot-pro",
    "osworld-g",
    "mmbench-gui",
    "ui-vision",
    "ui-vision-layout",
]
Space = Literal["0-1", "0-100", "0-1000", "pixels", "stated-size"]
BoxForm = Literal["xyxy", "xywh"]


class Benchmark(Settings):
    """One source of benchmarks."""

    source: str = Field(description="A file, folder or glob, or a jori OUTPUT; local or remote.")
    name: str | None = Field(None, min_length=1, description="Its name in the scores; null names it by its layout.")
    layout: Layout | None = Field(None, description="How to read it; null goes by its fields.")
    image_root: str | None = Field(None, description="The folder of its images or PDFs; null looks beside its files.")
    space: Space | None = Field(None, description="What the numbers of its boxes count; null goes by each file.")
    box: BoxForm | None = Field(None, description="How it writes a box; null goes by each file.")


def source_of(benchmark: Benchmark | str) -> str:
    return benchmark if isinstance(benchmark, str) else benchmark.source
