"""What each format makes of a table: its rows, their container, and how to load them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from jori.infra.errors import UserError
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.export import trainers
from jori.tasks.export.containers import JSONL, PARQUET, PARQUET_WITH_IMAGES, TAR, Container
from jori.tasks.export.folder import DATA, INDEX
from jori.tasks.export.reward import reward_file
from jori.tasks.export.table import Row, Table
from jori.tasks.export.trl import trl_rows, trl_schema, trl_usage
from jori.tasks.export.verl import VERL_SCHEMAS, VERL_USAGES, verl_rows

FORMATS = ("jsonl", "webdataset", "huggingface", "llama-factory", "ms-swift")
_FOR_ANY_TABLE = ("jsonl", "huggingface")
_FOR_CONVERSATIONS_ONLY = ("trl", "verl")
# The methods that each trainer has.
TRAINERS = {
    "llama-factory": ("sft", "dpo"),
    "ms-swift": ("sft", "dpo", "grpo"),
    "trl": ("sft", "dpo", "grpo"),
    "verl": ("sft", "grpo"),
}

_LOAD_DATASET = 'import os\n\nfrom datasets import load_dataset\n\nrows = load_dataset(os.getcwd(), split="{}")'
_LOAD_WEBDATASET = f"""from glob import glob

import webdataset

for sample in webdataset.WebDataset(sorted(glob("{DATA}/*.tar")), shardshuffle=False).decode("pil"):
    row = sample["json"]
    images = [field and sample[field] for field in row["images"]]"""
_TRAIN_LLAMA_FACTORY = (
    "llamafactory-cli train --model_name_or_path MODEL --template TEMPLATE --stage {} --do_train \\\n"
    f"    --dataset_dir . --dataset {trainers.LLAMA_FACTORY_DATASET} --cutoff_len 8192 --output_dir ../trained"
)
_TRAIN_MS_SWIFT = 'ROOT_IMAGE_DIR="$PWD" swift {} --model MODEL --dataset "$PWD" --output_dir ../trained'
_MS_SWIFT_COMMANDS = {
    "sft": "sft",
    "dpo": "rlhf --rlhf_type dpo",
    "grpo": "rlhf --rlhf_type grpo --reward_funcs REWARD",
}


class Layout(NamedTuple):
    container: Container
    schema: pa.Schema
    usage: str  # code to run in the export's folder
    reshape: Callable[[Row], Iterable[Row]] | None = None  # each has all of its images, or the first few
    extra_files: Mapping[str, bytes] = {}


def check_format(format: str, table: Table) -> None:
    if format not in (names := (*FORMATS, *_FOR_CONVERSATIONS_ONLY)):
        raise UserError(f"There is no format {format!r}. Choose one of: {', '.join(names)}.")
    if table.split == "test" and format in TRAINERS:
        raise UserError(
            f"The table {table.name} belongs to a benchmark, and {format} is a format for training. A model that "
            f"trains on a test set cannot be scored on it. Export it as {' or '.join(_FOR_ANY_TABLE)}."
        )
    if table.kind == "rows" and format not in _FOR_ANY_TABLE:
        raise UserError(
            f"The table {table.name} holds neither documents nor conversations, which {format} needs. "
            f"Export it as {' or '.join(_FOR_ANY_TABLE)}."
        )
    if table.kind == "documents" and format in _FOR_CONVERSATIONS_ONLY:
        raise UserError(
            f"The table {table.name} holds documents, and {format} takes only conversations. "
            f"Export it as one of: {', '.join(FORMATS)}."
        )
    if format in TRAINERS and table.method not in TRAINERS[format]:
        able = [name for name, methods in TRAINERS.items() if table.method in methods]
        raise UserError(
            f"The table {table.name} is for {table.method.upper()}, which {format} does not have. "
            f"Export it as one of: {', '.join(able)}."
        )


def choose_layout(format: str, table: Table, rows_with_images: int, convention: Convention | None) -> Layout:
    if format == "jsonl":
        return Layout(JSONL, table.schema, _LOAD_DATASET.format(table.split))
    if format == "webdataset":
        return Layout(TAR, table.schema, _LOAD_WEBDATASET)
    if format == "huggingface":
        container = PARQUET if table.kind == "rows" else PARQUET_WITH_IMAGES
        return Layout(container, table.schema, _LOAD_DATASET.format(table.split))
    kind, method = table.kind, table.method
    reward = reward_file() if method == "grpo" else {}
    if format == "trl":
        return Layout(PARQUET_WITH_IMAGES, trl_schema(table), trl_usage(method), partial(trl_rows, method), reward)
    if format == "verl":
        return Layout(
            PARQUET_WITH_IMAGES, VERL_SCHEMAS[method], VERL_USAGES[method], partial(verl_rows, method), reward
        )
    # Under a lower limit, a trainer would shrink the images away from their places.
    max_pixels = convention.max_pixels if convention and convention.counts_pixels else None
    if format == "ms-swift":
        limit = f"MAX_PIXELS={max_pixels} " if max_pixels else ""
        usage = limit + _TRAIN_MS_SWIFT.format("pt" if kind == "documents" else _MS_SWIFT_COMMANDS[method])
        reshape = partial(trainers.ms_swift_rows, kind, method)
        return Layout(JSONL, trainers.ms_swift_schema(table), usage, reshape, reward)
    # LLaMA-Factory guesses the types of JSON from the first rows it reads, and fails if only later ones have images.
    container = JSONL if rows_with_images in (0, table.manifest.tables[table.name].rows) else PARQUET
    usage = _TRAIN_LLAMA_FACTORY.format(method) + (f" --image_max_pixels {max_pixels}" if max_pixels else "")
    reshape, index = partial(trainers.llama_factory_rows, kind, method), trainers.llama_factory_index(DATA, table)
    return Layout(container, trainers.llama_factory_schema(table), usage, reshape, {INDEX: index})
