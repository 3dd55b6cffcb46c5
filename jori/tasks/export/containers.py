"""Encodes samples as one shard: JSON Lines, a tar file or Parquet."""

import base64
import io
import tarfile
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from jori.tasks.export.folder import image_name
from jori.tasks.export.samples import Sample, with_images
from jori.tasks.export.table import Row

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
