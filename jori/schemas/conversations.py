"""The columns that every table of conversations has. A recipe adds its own, such as provenance."""

import pyarrow as pa

# Outside the assistant's turns, each mark stands for the next of `images`, so a recipe breaks up any that is only text.
IMAGE_MARK = "<image>"

MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
# A role is system, user, assistant or tool. An image is an absolute location, or one relative to OUTPUT.
CONVERSATIONS = pa.schema({"id": pa.string(), "messages": pa.list_(MESSAGE), "images": pa.list_(pa.string())})
# A table that also has these is about screenshots of that size, and gives its places from 0 to 1.
GUI_COLUMNS = frozenset({"target", "width", "height"})

# For tables that pass users' conversations on. Calls and weights are in OpenAI's form, and `objects` in ms-swift's.
TOOL_CALL = pa.struct({"type": pa.string(), "function": pa.struct({"name": pa.string(), "arguments": pa.string()})})
FULL_MESSAGE = pa.struct([*MESSAGE, ("weight", pa.float64()), ("tool_calls", pa.list_(TOOL_CALL))])
OBJECTS = pa.struct(
    {
        "ref": pa.list_(pa.string()),
        "bbox": pa.list_(pa.list_(pa.float64())),
        "bbox_type": pa.string(),
        "image_id": pa.list_(pa.int64()),
    }
)
FULL_CONVERSATIONS = pa.schema(
    {
        "id": pa.string(),
        "messages": pa.list_(FULL_MESSAGE),
        "images": pa.list_(pa.string()),
        "tools": pa.string(),  # a JSON list
        "objects": OBJECTS,
    }
)
