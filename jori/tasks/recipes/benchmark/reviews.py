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


class Seen(NamedTuple):
    """A reviewer's verdict on an item, as one of their tabs shows it."""

    accepted: bool | None = None
    note: str = ""


class ChangedElsewhere(Exception):
    """Nothing was saved, since the reviewer has meanwhile given the `stored` verdict."""

    def __init__(self, stored: Seen) -> None:
        self.stored = stored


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


def person(name: str) -> str:
    """What all names of one reviewer have in common: `Kim`, `kim.` and `k im` are one person's."""
    name = reviewer_name(name)
    return "".join(letter for letter in name if unicodedata.category(letter)[0] not in "PZ") or name


def standing(reviews: Sequence[Review]) -> Literal["accepted", "rejected", "pending"]:
    """One rejection drops an item, and two different reviewers must accept it."""
    if not all(review.accepted for review in reviews):
        return "rejected"
    reviewers = {person(review.reviewer) for review in reviews}
    return "accepted" if len(reviewers) >= _ACCEPTANCES_NEEDED else "pending"


def read_reviews(output: str) -> dict[str, list[Review]]:
    """By review key: one entry per reviewer, sorted by reviewer."""
    reviews: dict[str, dict[str, Review]] = defaultdict(dict)
    for file in _read_files(output):
        by = person(file.reviewer)
        for key, verdict in file.verdicts.items():
            # An earlier release took two spellings for two people. Of their verdicts, a rejection stands.
            if by not in reviews[key] or not verdict.accepted:
                reviews[key][by] = Review(file.reviewer, verdict.accepted, verdict.note)
    return {key: sorted(entries.values()) for key, entries in reviews.items()}


def _read_files(output: str, ending: str = "") -> list[_File]:
    listed = storage.list_files(
        f"{output}/reviews", lambda name: name.endswith(ending) and bool(_FILE_NAME.fullmatch(name))
    )
    return storage.overlapped(output, lambda file: _parse(output, file.path, storage.read(file.path)), listed)


def save_review(output: str, key: str, review: Review, seen: Seen | None = None) -> None:
    """Takes the place of this reviewer's earlier verdict on the item, unless that is another than they have `seen`."""
    if len(review.note) > MAX_NOTE_LENGTH:
        raise UserError(f"A note can have at most {MAX_NOTE_LENGTH:,} characters.")
    _replace(output, key, review.reviewer, _Verdict(accepted=review.accepted, note=review.note), seen)


def withdraw_review(output: str, key: str, reviewer: str, seen: Seen | None = None) -> None:
    _replace(output, key, reviewer, None, seen)


def _replace(output: str, key: str, reviewer: str, verdict: _Verdict | None, seen: Seen | None) -> None:
    if not re.fullmatch("[0-9a-f]{32}", key):
        raise ValueError(f"{key!r} is not a review key")
    files = [file for file in _read_files(output, f"/{key[:2]}.json") if key in file.verdicts]
    own = [file for file in files if person(file.reviewer) == person(reviewer)]
    # The verdict that `read_reviews` gives is the one replaced, and any under other spellings go.
    own = [file for file in reversed(own) if not file.verdicts[key].accepted] + [
        file for file in own if file.verdicts[key].accepted
    ]
    _replace_in_file(output, key, own[0].reviewer if own else reviewer_name(reviewer), verdict, seen)
    for file in own[1:]:
        _replace_in_file(output, key, file.reviewer, None, None)


def _replace_in_file(output: str, key: str, reviewer: str, verdict: _Verdict | None, seen: Seen | None) -> None:
    path = _path(output, key, reviewer)
    # One person may have two tabs or two servers open.
    for _ in range(_MOST_TRIES):
        before = storage.read(path) if storage.stat(path) else None
        verdicts = {} if before is None else _parse(output, path, before).verdicts
        stored = Seen(**verdicts[key].model_dump()) if key in verdicts else Seen()
        if seen is not None and seen != stored and verdicts.get(key) != verdict:
            raise ChangedElsewhere(stored)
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
