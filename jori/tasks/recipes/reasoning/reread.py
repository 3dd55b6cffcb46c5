"""For `jori view`: a rejected problem or trace whole, from what the step cache holds of its image."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jori.infra import cache, storage
from jori.infra.errors import UserError
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.images.formats import MAX_BYTES
from jori.tasks.engine.lookup import read_rows
from jori.tasks.engine.reread import StoredVersion, mask_tokens, masked_content
from jori.tasks.engine.rules import EXCLUDE_STAGE
from jori.tasks.recipes.reasoning.context import LETTERS, ImageResult, Thought
from jori.tasks.recipes.reasoning.generate import STEP
from jori.tasks.recipes.reasoning.traces import as_reply

_NAME = re.compile(r"#(\w+)(?:/t(\d+))?")


def reread_reasoning(stored: StoredVersion, signals: Mapping[str, Any]) -> dict[str, Any]:
    if not (name := _NAME.fullmatch(signals["id"], len(signals["image_id"]))):
        return {}
    problem = next(problem for problem in _result_of(stored, signals).problems if problem.name == name[1])
    content: dict[str, Any] = {"messages": [{"role": "user", "content": f"{IMAGE_MARK}\n{problem.text}"}]}
    content |= {"answer": LETTERS[problem.right]} if problem.options else {}
    if name[2]:
        trace = problem.traces[int(name[2]) - 1]
        content["messages"].append({"role": "assistant", "content": _as_text(trace.long or trace.short)})
        content |= {"short": trace.short.think, "cue": trace.cue}
    else:
        content["replies"] = list(map(_as_text, problem.thoughts))
    return masked_content(content, mask_tokens(stored.manifest))


def _as_text(thought: Thought) -> str:
    return thought.think if thought.choice is None else as_reply(thought)


def _result_of(stored: StoredVersion, signals: Mapping[str, Any]) -> ImageResult:
    entry = _entries(stored).get(signals["image_id"])
    if entry and storage.stat(f"{stored.output}/{entry}"):
        result = cache.get_record(stored.output, entry, ImageResult)
        if result.hash == signals["images"][0]["hash"]:
            return result
    raise UserError("What the run cached of its image cannot be found.")


@lru_cache(1)
def _entries(stored: StoredVersion) -> dict[str, str]:
    """By image. The lineage lists them in the order of the tables, without the images that were never opened."""
    entries = (name for name in stored.lineage.entries if name.startswith(f"cache/{STEP}/"))
    columns = ["id", "unit", "stage", "reason", "images"]
    files = (read_rows(f"{stored.output}/{name}", columns) for name in stored.manifest.tables["signals"].files)
    opened = (row["id"] for rows in files for row in rows if row["unit"] == "images" and _was_opened(row))
    return dict(zip(opened, entries, strict=False))


def _was_opened(row: Mapping[str, Any]) -> bool:
    if row["stage"] in ("read", EXCLUDE_STAGE) or row["reason"] == "near_copy" or not row["images"][0]["location"]:
        return False
    file = row["reason"] == "too_large" and storage.stat(row["images"][0]["location"])
    return not (file and file.size > MAX_BYTES)
