"""Arrow schemas of the tables in a version."""

import pyarrow as pa


def extended(schema: pa.Schema, /, **columns: pa.DataType) -> pa.Schema:
    return pa.schema([*schema, *columns.items()])


PERMUTATIONS = 128
SIGNATURE = pa.binary(4 * PERMUTATIONS)

# How the rows that a recipe parses into the step cache begin. `problem` and `detail` say why one could not be read.
PARSED = pa.schema(
    {
        "id": pa.string(),
        "source_file": pa.string(),
        "source_row": pa.int64(),
        "problem": pa.string(),
        "detail": pa.string(),
        "content_hash": pa.uint64(),
    }
)
LAST_IN_ANY_TIE = 2**64 - 1  # the content hash of a row that could not be read

# Where a record came from, and what was decided. `stage` and what follows are null for a kept record.
VERDICT = pa.schema(
    {
        "id": pa.string(),
        "source_file": pa.string(),
        "source_row": pa.int64(),
        "stage": pa.string(),
        "reason": pa.string(),
        "value": pa.float64(),
        "threshold": pa.float64(),
        "duplicate_of": pa.string(),
        "detail": pa.string(),
    }
)
REJECTED = extended(VERDICT, excerpt=pa.string())

# One image of a record. `location` is absolute, or relative to OUTPUT; `problem` says why it cannot be used.
IMAGE = pa.struct(
    {
        "reference": pa.string(),
        "location": pa.string(),
        "hash": pa.string(),
        "width": pa.int64(),
        "height": pa.int64(),
        "problem": pa.string(),
    }
)

IMAGE_INFO = pa.struct({"width": pa.int32(), "height": pa.int32(), "alt": pa.string(), "metadata": pa.string()})
# `texts`, `images` and `image_info` are parallel. `metadata` is JSON, so that every file has this one schema.
DOCUMENTS = pa.schema(
    {
        "id": pa.string(),
        "texts": pa.list_(pa.string()),
        "images": pa.list_(pa.string()),
        "image_info": pa.list_(IMAGE_INFO),
        "url": pa.string(),
        "metadata": pa.string(),
    }
)
# In the metadata of a file of documents. An earlier jori wrote none, and left ids and URLs unmasked.
MASKED = {b"jori.masked": b"text,fields,references"}
