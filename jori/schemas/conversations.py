"""The columns that every table of conversations has. A recipe adds its own, such as provenance."""

import pyarrow as pa

# Each mark in the messages stands for the next of `images`, so a recipe must break up any that is only text.
IMAGE_MARK = "<image>"

MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
# A role is system, user or assistant. An image is an absolute location, or one relative to OUTPUT.
CONVERSATIONS = pa.schema({"id": pa.string(), "messages": pa.list_(MESSAGE), "images": pa.list_(pa.string())})
