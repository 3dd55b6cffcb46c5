"""The export formats: which tables each takes, in which coordinates, and how it encodes and loads their rows."""

import base64
import io
import tarfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from jori.infra.errors import UserError
from jori.schemas.conversations import GUI_COLUMNS
from jori.tasks.data.coordinates.conventions import CHOICES, Convention, choose_convention, in_convention
from jori.tasks.data.images.load import is_too_thin
from jori.tasks.export import trainers
from jori.tasks.export.folder import DATA, INDEX, image_name
from jori.tasks.export.reward import reward_file
from jori.tasks.export.samples import Sample, with_images
from jori.tasks.export.table import Row, Table
from jori.tasks.export.trainers import VERL_SCHEMAS, VERL_USAGES, Unfit, trl_rows, trl_schema, trl_usage, verl_rows

_EMBEDDED_IMAGES = pa.field("images", pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})))
# Sequence is the name that `datasets` reads both before and since version 4. It infers the other columns.
_IMAGE_FEATURE = {"info": {"features": {"images": {"_type": "Sequence", "feature": {"_type": "Image"}}}}}
_ROW_GROUP_BYTES = 16 << 20  # a streaming reader holds a whole row group


class Container(NamedTuple):
    extension: str
    # Takes the samples, the schema of their rows, and a label that no other shard has.
    encode: Callable[[list[Sample], pa.Schema, str], bytes | memoryview]
    images_beside: bool = False  # as files of their own, which the rows name


def _json(row: Row) -> bytes:
    return orjson.dumps(row, default=_as_text)


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _naming_files(sample: Sample) -> Row:
    return with_images(sample, (image_name(*image) for image in sample.images))


def _jsonl(samples: list[Sample], schema: pa.Schema, label: str) -> bytes:
    return b"".join(_json(_naming_files(sample)) + b"\n" for sample in samples)


def _tar(samples: list[Sample], schema: pa.Schema, label: str) -> memoryview:
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as tar:
        for number, sample in enumerate(samples):
            images = {f"{index}.{image.extension}": image.content for index, image in enumerate(sample.images)}
            for field, content in {"json": _json(with_images(sample, images)), **images}.items():
                # An id may hold dots or slashes, which would cut the key short.
                member = tarfile.TarInfo(f"{label}-{number:06}.{field}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return sink.getbuffer()


def _parquet(samples: list[Sample], rows: list[Row], schema: pa.Schema) -> memoryview:
    group_rows = max(1, int(len(samples) * _ROW_GROUP_BYTES / max(sum(sample.weight for sample in samples), 1)))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=False, write_statistics=False) as writer:
        for start in range(0, len(rows), group_rows):
            writer.write_table(pa.Table.from_pylist(rows[start : start + group_rows], schema))
    return memoryview(sink.getvalue())


def _parquet_naming_files(samples: list[Sample], schema: pa.Schema, label: str) -> memoryview:
    return _parquet(samples, [_naming_files(sample) for sample in samples], schema)


def _parquet_embedding_images(samples: list[Sample], schema: pa.Schema, label: str) -> memoryview:
    rows = [with_images(sample, ({"bytes": image.content} for image in sample.images)) for sample in samples]
    schema = schema.set(schema.get_field_index("images"), _EMBEDDED_IMAGES)
    return _parquet(samples, rows, schema.with_metadata({"huggingface": orjson.dumps(_IMAGE_FEATURE)}))


JSONL = Container("jsonl", _jsonl, images_beside=True)
TAR = Container("tar", _tar)
PARQUET = Container("parquet", _parquet_naming_files, images_beside=True)
PARQUET_WITH_IMAGES = Container("parquet", _parquet_embedding_images)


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


def convention_for(table: Table, format: str, coordinates: str | None, max_pixels: int | None) -> Convention | None:
    if table.kind != "conversations" or not set(table.schema.names) >= GUI_COLUMNS:
        if coordinates is not None or max_pixels is not None:
            raise UserError(
                f"--coordinates and --max-pixels are for conversations with places, which the table {table.name} of "
                f"the flow {table.manifest.flow} does not hold."
            )
        return None
    if coordinates is None and format in TRAINERS:
        raise UserError(f"{format} needs --coordinates, for the model that you train. Choose one of: {CHOICES}.")
    return choose_convention("0-1" if coordinates is None else coordinates, max_pixels)


def placed(row: Row, convention: Convention | None) -> tuple[Row, tuple[int, int] | None]:
    """The row, and the size that its image must be given, if any."""
    if convention is None:
        return row, None
    row = in_convention(row, convention)
    if not convention.counts_pixels:
        return row, None
    size = row["width"], row["height"]
    if is_too_thin(*size) or convention.frame(*size) != size:
        raise Unfit("whose image the trainer would resize again, or refuse")
    return row, size
