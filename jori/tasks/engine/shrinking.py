"""Keeps a version that has lost most of its rows from becoming current, unless changed settings explain the loss.

A funnel's result is the product of its stages' yields. A stage's change in yield is explained if a setting that acts
at that stage has changed. What is left must keep at least half of the rows.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.schemas.manifest import Manifest, Stage

_MIN_SHARE = 0.5
_SOURCE = "source"
_MODEL_FAILURES = {"refused", "too_long", "server_error", "cut_off", "loop", "off_schema"}
# A higher max_ or a lower min_ loses no rows, except for these.
_NOT_THRESHOLDS = ("chunks.max_pages", "dataset.max_pixels")


def _asking(*roles: str) -> list[str]:
    """A new revision is left out: nobody expects new weights of the same model to reject most of the data."""
    fields = ("name", "extra", "profile", "predictions")
    return ["prompts", "language", *(f"models.{role}.{field}" for role in roles for field in fields)]


_TEXT_COLUMNS = ["columns.text", "columns.texts"]
_WRITER = _asking("default", "writer")
_DOCUMENT_SETTINGS = {
    _SOURCE: ["render.pattern"],
    "read": ["render"],
    "markdown": ["render", *_asking("default", "reader")],
    "edu": ["chunks", *_WRITER],
    "questions": ["chunks", "items", *_WRITER, *_asking("verifier")],
    # Whatever changes an item's wording or pages has it reviewed again.
    "review": ["chunks", "items", "markdown", "render", "models", "prompts", "language"],
}
_GUI_LABELS = ["datasets", "dataset.layout", "dataset.space", "dataset.max_pixels", "dataset.box"]
# The settings that act at each stage, besides the section that has the stage's name.
_ACTING_AT: dict[str, dict[str, list[str]]] = {
    "interleaved": {
        **dict.fromkeys(("language", "repetition", "quality", "sentences", "lines", "dedup"), _TEXT_COLUMNS),
        "read": ["columns"],
        "images": ["columns.images", "columns.texts"],
    },
    "pdf": _DOCUMENT_SETTINGS,
    "benchmark": _DOCUMENT_SETTINGS,
    "gui": {
        _SOURCE: ["datasets", "dataset.files", "dataset.layout"],
        "read": _GUI_LABELS,
        "screenshot": ["datasets", "dataset.image_root"],
        "label": _GUI_LABELS,
        "cross_check": [*_GUI_LABELS, *_asking("default", "first", "second")],
        "balance": ["datasets", "dataset.domain", "dataset.name"],
    },
    "reasoning": {
        "image": ["images.root"],
        "objects": ["detector"],
        "caption": _asking("default", "captioner"),
        "questions": ["objects", "detector", "compose.per_image", "compose.parts", *_WRITER],
        "dedup": ["embedder"],
        "compose": _WRITER,
        "rollouts": _asking("default", "solver"),
        "traces": ["rollouts", *_asking("default", "solver", "thinker")],
    },
    "multi-image": {
        "twin": ["share", "seed", "methods", "options", *_asking("verifier")],
        "verify": _asking("verifier"),
    },
}
_NEVER_EXPLAINING = ("download_timeout", "actors", "concurrency", "patience", "timeout", "url", "api_key_env")
# Besides its last stage, a flow may have another whose survivors are rows of a table: originals, or drafted items.
_ALSO_GUARDED = {"multi-image": "images", "benchmark": "questions"}
_MIN_TWINS = 10  # they are a random draw, and fewer halve by chance


class _Step(NamedTuple):
    """The source, or a stage."""

    unit: str
    received: int  # from the step before, in that step's unit
    survivors: int
    reasons: Counter[str]

    @property
    def rate(self) -> float:
        return self.survivors / self.received


def refuse_unexplained_loss(output: str, current: Manifest, new: Manifest) -> None:
    if "kept" not in new.tables or current.is_trial or new.is_trial or current.version == new.version:
        return
    before, after = _steps(current.stages), _steps(new.stages)
    changed = _tightened(current.settings, new.settings)
    for last in dict.fromkeys([_ALSO_GUARDED.get(new.flow, new.stages[-1].name), new.stages[-1].name]):
        old, now = before.get(last) or before[current.stages[-1].name], after[last]
        if now.survivors >= _MIN_SHARE * old.survivors or (now.unit == "twins" and old.survivors < _MIN_TWINS):
            continue
        factors = _unexplained_factors(new.flow, before, after, last, changed)
        if math.prod(factors.values()) < _MIN_SHARE:
            losses = sorted((name for name, factor in factors.items() if factor < 1), key=factors.__getitem__)
            where = "".join(f"\n  {_describe(name, before.get(name), after[name])}" for name in losses[:3])
            raise UserError(
                f"This run kept {now.survivors:,} where the current version of {output} has {old.survivors:,} "
                f"{old.unit}, and no changed setting explains that:{where}\nVersion {current.version} stays current. "
                f"The new version's report is {output}/{new.report}. If the loss is meant, add "
                "--set allow_shrink=true; the work and the replies are kept, so nothing is paid for again."
            )


def _steps(stages: Sequence[Stage]) -> dict[str, _Step]:
    """A stage that counts parts, such as pages between two stages of documents, counts with the one after it."""
    steps = {_SOURCE: _Step(stages[0].unit, 1, stages[0].entered, Counter())}
    previous, reasons = steps[_SOURCE], Counter[str]()
    for place, stage in enumerate(stages):
        reasons.update(stage.reasons)
        if stage.unit == previous.unit or all(later.unit != previous.unit for later in stages[place:]):
            previous = steps[stage.name] = _Step(
                stage.unit, previous.survivors, stage.entered - stage.rejected, reasons
            )
            reasons = Counter()
    return steps


def _tightened(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The settings that have changed in a way that can lose rows."""
    old, new = dotted(before), dotted(after)

    def can_lose_rows(name: str) -> bool:
        leaf, was, now = name.rpartition(".")[2], old.get(name), new.get(name)
        if was == now or (leaf in _NEVER_EXPLAINING and name != "render.timeout"):
            return False
        if ".extra." in name:
            return True
        if name not in old or name not in new:  # another release added or removed it
            return False
        if leaf.startswith(("min_", "max_")) and name not in _NOT_THRESHOLDS:
            return now is not None and (was is None or (now > was) == leaf.startswith("min_"))
        return True

    return list(filter(can_lose_rows, old | new))


def _unexplained_factors(
    flow: str, before: dict[str, _Step], after: dict[str, _Step], last: str, changed: Sequence[str]
) -> dict[str, float]:
    """By step up to `last`: its yield now, as a multiple of what it was."""
    factors, follows_a_change = {}, False
    for name, now in after.items():
        old = before.get(name, _Step(now.unit, 1, 1, Counter()))
        if _is_explained(flow, name, now.reasons - old.reasons, changed):
            follows_a_change = True
        elif now.received and old.survivors:
            # After a changed stage, other rows arrive. A lower yield is then no loss unless more are rejected.
            only_filters = now.received == now.survivors + now.reasons.total()
            is_harmless = follows_a_change and only_filters and now.reasons.total() <= old.reasons.total()
            factors[name] = max(now.rate / old.rate, 1 if is_harmless else 0)
        if name == last:
            break
    return factors


def _is_explained(flow: str, stage: str, new_rejections: Counter[str], changed: Sequence[str]) -> bool:
    def most_are(*reasons: str) -> bool:
        return 2 * sum(new_rejections[reason] for reason in reasons) >= new_rejections.total() > 0

    sections = tuple(f"{name}." for name in (stage, *_ACTING_AT.get(flow, {}).get(stage, ())))
    acting = [name for name in changed if f"{name}.".startswith(sections)]
    if most_are(*_MODEL_FAILURES):  # a server that fails is at fault, whichever model was chosen
        return most_are("cut_off") and any(name.endswith("max_tokens") for name in acting)
    return bool(acting) or most_are("reviewer_rejected")


def _describe(name: str, old: _Step | None, now: _Step) -> str:
    if name == _SOURCE and old:
        return f"The source has {now.survivors:,} instead of {old.survivors:,} {now.unit}."
    more = (now.reasons - (old.reasons if old else Counter())).most_common(3)
    reasons = ", ".join(f"{reason} {count:+,}" for reason, count in more)
    was = f" instead of {old.survivors:,}" if old else ""
    return f"The stage {name} leaves {now.survivors:,}{was} {now.unit}{f' ({reasons})' * bool(reasons)}."
