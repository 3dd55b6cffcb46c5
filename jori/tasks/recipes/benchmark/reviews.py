"""People's verdicts on benchmark items, in OUTPUT/reviews/REVIEWER/XX.json.

Each reviewer has a folder, so no two write the same file. XX is how the keys in a file begin: a verdict rewrites only a
few others, and reading them all takes at most 256 requests per reviewer.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import orjson
from pydantic import BaseModel, ConfigDict

from jori.infra import storage
from jori.infra.errors import RunError, UserError

FORMAT = 1
MAX_NAME_LENGTH = 80
MAX_NOTE_LENGTH = 2000
_ACCEPTANCES_NEEDED = 2
_MOST_TRIES = 100
_FILE_NAME = re.compile(r"[0-9a-f]{16}/[0-9a-f]{2}\.json")


class Review(NamedTuple):
    reviewer: str
    accepted: bool
    note: str


class _Verdict(BaseModel):
    model_config = ConfigDict(strict=True)

    accepted: bool
    note: str


class _File(BaseModel):
    format: int
    reviewer: str
    verdicts: dict[str, _Verdict]


def reviewer_name(typed: str) -> str:
    """The one spelling of a name, whatever its case, spacing, Unicode form and invisible marks."""
    visible = "".join(letter for letter in typed if unicodedata.category(letter) != "Cf")
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())
    name = " ".join(folded.split())
    if not 0 < len(name) <= MAX_NAME_LENGTH or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise UserError(f"A reviewer's name must be 1 to {MAX_NAME_LENGTH} printable characters.")
    return name


def standing(reviews: Sequence[Review]) -> Literal["accepted", "rejected", "pending"]:
    """One rejection drops an item, and two different reviewers must accept it."""
    if not all(review.accepted for review in reviews):
        return "rejected"
    reviewers = {reviewer_name(review.reviewer) for review in reviews}
    return "accepted" if len(reviewers) >= _ACCEPTANCES_NEEDED else "pending"


def read_reviews(output: str) -> dict[str, list[Review]]:
    """By review key: one entry per reviewer, sorted by reviewer."""
    listed = storage.list_files(f"{output}/reviews", lambda name: bool(_FILE_NAME.fullmatch(name)))
    reviews = defaultdict(list)
    for file in storage.overlapped(output, lambda file: _parse(output, file.path, storage.read(file.path)), listed):
        for key, verdict in file.verdicts.items():
            reviews[key].append(Review(file.reviewer, verdict.accepted, verdict.note))
    return {key: sorted(entries) for key, entries in reviews.items()}


def save_review(output: str, key: str, review: Review) -> None:
    """Takes the place of this reviewer's earlier verdict on the item, if any."""
    if len(review.note) > MAX_NOTE_LENGTH:
        raise UserError(f"A note can have at most {MAX_NOTE_LENGTH:,} characters.")
    _replace(output, key, reviewer_name(review.reviewer), _Verdict(accepted=review.accepted, note=review.note))


def withdraw_review(output: str, key: str, reviewer: str) -> None:
    _replace(output, key, reviewer_name(reviewer), None)


def _replace(output: str, key: str, reviewer: str, verdict: _Verdict | None) -> None:
    if not re.fullmatch("[0-9a-f]{32}", key):
        raise ValueError(f"{key!r} is not a review key")
    path = _path(output, key, reviewer)
    # One person may have two tabs or two servers open.
    for _ in range(_MOST_TRIES):
        before = storage.read(path) if storage.stat(path) else None
        verdicts = {} if before is None else _parse(output, path, before).verdicts
        if verdict is None:
            verdicts.pop(key, None)
        else:
            verdicts[key] = verdict
        after = _File(format=FORMAT, reviewer=reviewer, verdicts=verdicts).model_dump_json(indent=2)
        if storage.swap(path, after.encode() + b"\n", before):
            return
    raise RunError(f"{path} kept changing while a verdict was being saved. Try again.")


def _path(output: str, key: str, reviewer: str) -> str:
    return f"{output}/reviews/{hashlib.sha256(reviewer.encode()).hexdigest()[:16]}/{key[:2]}.json"


def _parse(output: str, path: str, content: bytes) -> _File:
    advice = "Restore it, or delete it and review its items again."
    try:
        fields = orjson.loads(content)
        if fields["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer jori. Upgrade to read it.")
        file = _File.model_validate(fields)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"The review file {path} is damaged. {advice}") from None
    # Its reviewer could neither change nor withdraw a verdict that lies elsewhere.
    if any(_path(output, key, file.reviewer) != path for key in file.verdicts):
        raise UserError(f"The review file {path} holds verdicts that belong in another file. {advice}")
    return file
