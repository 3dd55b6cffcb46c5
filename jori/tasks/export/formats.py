"""What each format makes of a table: its rows, their container, and how to load them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pyarrow as pa

from jori.infra.errors import UserError
from jori.schemas.conversations import CONVERSATIONS
from jori.tasks.export import trainers
from jori.tasks.export.containers import JSONL, PARQUET, PARQUET_WITH_IMAGES, TAR, Container
from jori.tasks.export.folder import DATA, INDEX
from jori.tasks.export.table import Kind, Row, Table
from jori.tasks.gui.conventions import Convention

FORMATS = ("jsonl", "webdataset", "huggingface", "llama-factory", "ms-swift")
_FOR_ANY_TABLE = ("jsonl", "huggingface")

_LOAD_DATASET = 'import os\n\nfrom datasets import load_dataset\n\nrows = load_dataset(os.getcwd(), split="train")'
_LOAD_WEBDATASET = f"""from glob import glob

import webdataset

for sample in webdataset.WebDataset(sorted(glob("{DATA}/*.tar")), shardshuffle=False).decode("pil"):
    row = sample["json"]
    images = [field and sample[field] for field in row["images"]]"""
_TRAIN_LLAMA_FACTORY = (
    "llamafactory-cli train --model_name_or_path MODEL --template TEMPLATE --stage sft --do_train \\\n"
    f"    --dataset_dir . --dataset {trainers.LLAMA_FACTORY_DATASET} --cutoff_len 8192 --output_dir ../trained"
)
_TRAIN_MS_SWIFT = 'ROOT_IMAGE_DIR="$PWD" swift {} --model MODEL --dataset "$PWD" --output_dir ../trained'


class Layout(NamedTuple):
    container: Container
    schema: pa.Schema
    usage: str  # code to run in the export's folder
    reshape: Callable[[Kind, Row], Row] | None = None
    extra_files: Mapping[str, bytes] = {}


def check_format(format: str, table: Table) -> None:
    if format not in FORMATS:
        raise UserError(f"There is no format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    if table.kind == "rows" and format not in _FOR_ANY_TABLE:
        raise UserError(
            f"The table {table.name} holds neither documents nor conversations, which {format} needs. "
            f"Export it as {' or '.join(_FOR_ANY_TABLE)}."
        )


def choose_layout(format: str, table: Table, rows_with_images: int, convention: Convention | None) -> Layout:
    if format == "jsonl":
        return Layout(JSONL, table.schema, _LOAD_DATASET)
    if format == "webdataset":
        return Layout(TAR, table.schema, _LOAD_WEBDATASET)
    if format == "huggingface":
        return Layout(PARQUET if table.kind == "rows" else PARQUET_WITH_IMAGES, table.schema, _LOAD_DATASET)
    # Under a lower limit, a trainer would shrink the images away from their places.
    max_pixels = convention.max_pixels if convention and convention.counts_pixels else None
    if format == "ms-swift":
        schema, command = (CONVERSATIONS, "pt") if table.kind == "documents" else (table.schema, "sft")
        limit = f"MAX_PIXELS={max_pixels} " if max_pixels else ""
        return Layout(JSONL, schema, limit + _TRAIN_MS_SWIFT.format(command), trainers.ms_swift_row)
    # LLaMA-Factory guesses the types of JSON from the first rows it reads, and fails if only later ones have images.
    container = JSONL if rows_with_images in (0, table.manifest.tables[table.name].rows) else PARQUET
    index = {INDEX: trainers.llama_factory_index(DATA)}
    limit = f" --image_max_pixels {max_pixels}" if max_pixels else ""
    return Layout(container, CONVERSATIONS, _TRAIN_LLAMA_FACTORY + limit, trainers.llama_factory_row, index)
