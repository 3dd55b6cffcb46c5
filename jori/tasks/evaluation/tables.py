"""Arrow schemas of the evaluate flow."""

import pyarrow as pa

SCORES = pa.schema(
    {
        "benchmark": pa.string(),
        "group": pa.string(),
        "metric": pa.string(),
        "value": pa.float64(),
        "low": pa.float64(),
        "high": pa.float64(),
        "items": pa.int64(),
    }
)
# A metric is the total of its items' sums over the total of their weights.
TERM = pa.struct({"metric": pa.string(), "sum": pa.float64(), "weight": pa.float64()})
REPLIES = pa.schema(
    {
        "benchmark": pa.string(),
        "id": pa.string(),
        "subject": pa.string(),  # twins, and the questions on one document or screenshot, share one
        "groups": pa.list_(pa.string()),
        "question": pa.string(),
        "expected": pa.string(),
        "reply": pa.string(),
        "read": pa.string(),
        "parsed": pa.bool_(),
        "problem": pa.string(),
        "score": pa.float64(),  # by the benchmark's first metric
        "scores": pa.list_(TERM),
        "overlap": pa.string(),  # question, image or null
        "source_file": pa.string(),
        "source_row": pa.int64(),
    }
)
TABLES = {"scores": SCORES, "replies": REPLIES}
