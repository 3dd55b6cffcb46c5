"""What a checkpoint's jori.json says of its training. It needs no torch."""

from collections.abc import Iterator
from typing import Any

import orjson

from jori.infra import storage, versions
from jori.infra.errors import UserError

_MOST_ANCESTORS = 32


def read_object(path: str) -> dict[str, Any]:
    try:
        return dict(orjson.loads(storage.read(path)))
    except (ValueError, TypeError):
        raise UserError(f"{path} is not a JSON object.") from None


def read_notes(folder: str) -> dict[str, Any]:
    notes = read_object(f"{folder}/jori.json") if storage.stat(f"{folder}/jori.json") else {}
    # Older checkpoints have their split only in the manifest of their version.
    if notes and "held_out" not in notes and (head := versions.read_head(folder.rpartition("/")[0])):
        settings = head.manifest.settings
        if head.manifest.version == notes.get("version"):
            notes["held_out"] = {"share": settings["held_out"]["share"], "seed": settings["seed"]}
    return notes


def with_ancestors(notes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Then those of the checkpoints that it was trained from."""
    for _ in range(_MOST_ANCESTORS):
        yield notes
        base = notes.get("base_model") or ""
        if not (notes := read_notes(base) if base.startswith("/") or storage.is_remote(base) else {}):
            return


def unseen_split(notes: dict[str, Any], source: str, share: float | None, seed: int | None) -> dict[str, float]:
    """Fills in the share and the seed of the rows of an OUTPUT that none of its training runs learned."""
    source, version = storage.absolute(source), versions.current(storage.absolute(source)).version
    splits = [
        own.get("held_out")
        for own in with_ancestors(notes)
        if any(one["source"] == source or one["version"] == version for one in own.get("datasets", ()))
    ]
    if None in (share, seed) and splits:
        if None in splits or len({one["seed"] for one in splits if one}) > 1:
            raise UserError(
                f"The model was trained on {source}, and its runs do not name one set of held-out rows. "
                "Set held_out.share and held_out.seed."
            )
        # With one seed, a smaller share's rows are among a larger one's.
        least = min(filter(None, splits), key=lambda one: one["share"])
        return {"share": least["share"] if share is None else share, "seed": least["seed"] if seed is None else seed}
    return {"share": share or 1, "seed": seed or 0}
