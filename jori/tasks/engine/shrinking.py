"""Keeps a version that has lost most of its rows from becoming current, unless changed settings explain the loss.

A funnel's result is the product of its stages' yields. A tightened threshold explains exactly the rows that the old
one would have let through. Any other setting, such as a model or a prompt, explains the change in yield of the stages
at which it acts, unless bad input or a failing server is behind it. What is left must keep at least half of the rows.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import storage
from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.schemas.manifest import Manifest, Stage
from jori.tasks.data.readers.parquet import open_parquet

_MIN_SHARE = 0.5
_SOURCE = "source"
_MODEL_FAILURES = ("refused", "too_long", "server_error", "cut_off", "loop", "off_schema")
_BAD_INPUT = (
    *("invalid_json", "invalid_value", "not_an_object", "file_cut_short", "empty_file", "damaged_record", "http_error"),
    *("not_a_pdf", "broken_pdf", "broken_tiff", "encrypted", "no_pages"),
    *("missing", "missing_image", "not_an_image", "broken", "broken_image"),
)
# Thresholds on a row's value whose names do not say that they are maxima.
_OTHER_MAXIMA = ("dedup.threshold", "exclude.threshold", "cross_check.distance")
# These are named like thresholds, but change the rows in either direction.
_NOT_THRESHOLDS = ("chunks.max_pages", "dataset.max_pixels")
# These reject rows once they are set, and the current version may be from a release that lacked them.
_ADDED_FILTERS = (
    "exclude.benchmarks",
    "dedup.against",
    "blocklist.urls",
    "blocklist.words",
    "dedup.near_copies",
    "images.near_copies",
)
# Limits that leave no value in a rejected row, with the reason that they give it.
_REASON_OF_LIMIT = {
    "max_tokens": "cut_off",
    "render.max_pages": "too_many_pages",
    "render.timeout": "render_timeout",
    "objects.min_area": "no_objects",
    "detector.min_score": "no_objects",
}


def _asking(*roles: str) -> list[str]:
    """A new revision is left out: nobody expects new weights of the same model to reject most of the data."""
    fields = ("name", "extra", "profile", "predictions")
    return ["prompts", "language", *(f"models.{role}.{field}" for role in roles for field in fields)]


_TEXT_COLUMNS = ["columns.text", "columns.texts"]
_WRITER = _asking("default", "writer")
_GUI_LABELS = ["datasets", "dataset.layout", "dataset.space", "dataset.max_pixels", "dataset.box"]
# The settings that act at a stage of this name in any flow, besides the section that has the stage's name.
_ACTING_AT = {
    _SOURCE: ["render.pattern", "datasets", "dataset.files", "dataset.layout"],
    "read": ["plugins", "columns", "render", *_GUI_LABELS],
    **dict.fromkeys(("language", "repetition", "quality", "sentences", "lines"), _TEXT_COLUMNS),
    "images": ["columns.images", "columns.texts"],
    "dedup": [*_TEXT_COLUMNS, "embedder"],
    "markdown": ["render", *_asking("default", "reader")],
    "edu": ["chunks", *_WRITER],
    "questions": [
        *("chunks", "cross_page", "items", "objects", "detector", "compose.per_image", "compose.parts"),
        *_asking("default", "writer", "verifier"),
    ],
    # Whatever changes an item's wording or pages has it reviewed again.
    "review": ["chunks", "items", "markdown", "render", "models", "prompts", "language"],
    "label": _GUI_LABELS,
    "cross_check": [*_GUI_LABELS, *_asking("default", "first", "second")],
    "balance": ["datasets", "dataset.domain", "dataset.name"],
    "image": ["dedup.near_copies"],
    "objects": ["detector"],
    "caption": _asking("default", "captioner"),
    "compose": _WRITER,
    "rollouts": _asking("default", "solver"),
    "traces": ["rollouts", *_asking("default", "solver", "thinker")],
    "twin": ["share", "seed", "methods", "options", *_asking("verifier")],
    "verify": _asking("verifier"),
    "signals": ["plugins", "scores", *_asking("judge")],
    "rewrite": _WRITER,
}
# These change how a run goes about its work, or where it looks for images. Nobody sets them in order to lose rows.
_NEVER_EXPLAINING = (
    *("actors", "concurrency", "patience", "timeout", "url", "api_key_env"),
    *("root", "download", "download_timeout", "download_max_mb", "allow_private_hosts"),
)
# The rows that enter one of these stages are a table too: originals, or drafted items.
_GUARDED_BEFORE = ("twin", "review")
_MIN_TWINS = 10  # they are a random draw, and fewer halve by chance


class _Threshold(NamedTuple):
    """One that was tightened. A row that breaks it has its value and the new threshold in the `signals` table."""

    setting: str
    old: float | None
    new: float

    def alone_rejects(self, rows: pa.RecordBatch) -> np.ndarray:
        """Whether each row broke it, and would have passed the old one."""
        stage, *names = (self.setting if "." in self.setting else f"rules.{self.setting}").split(".")
        broke = pc.and_(pc.equal(rows["stage"], stage), pc.equal(rows["threshold"], self.new))
        if names[-1] in ("min", "max"):  # signals.NAME.max
            broke = pc.and_(broke, pc.equal(rows["reason"], names[0]))
        if self.old is not None:
            passes = pc.greater_equal if self.old < self.new else pc.less_equal
            broke = pc.and_(broke, passes(rows["value"], self.old))
        return _as_flags(broke)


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
    names = list(after)
    guarded = [name for name, following in itertools.pairwise(names) if following in _GUARDED_BEFORE]
    for last in [*guarded, names[-1]]:
        old, now = before.get(last) or before[current.stages[-1].name], after[last]
        if now.survivors >= _MIN_SHARE * old.survivors or (now.unit == "twins" and old.survivors < _MIN_TWINS):
            continue
        thresholds, others = _changes(dotted(current.settings), dotted(new.settings))
        others += ["plugins"] * (current.plugin_key != new.plugin_key)
        explained = _count_explained(output, new, thresholds)
        factors = _unexplained_factors(before, after, last, explained, others)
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


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[list[_Threshold], list[str]]:
    """The settings that have changed in a way that can lose rows: thresholds, and the names of the others."""
    thresholds, others = [], []
    for name in {**old, **new}:
        leaf, was, now = name.rpartition(".")[2], old.get(name), new.get(name)
        if was == now or (leaf in _NEVER_EXPLAINING and name not in _REASON_OF_LIMIT):
            continue
        bound = "max" if name in _OTHER_MAXIMA else leaf.partition("_")[0]
        if ".extra." in name or (name in _ADDED_FILTERS and now):
            others.append(name)
        elif (name not in old or name not in new) and leaf not in ("min", "max"):
            continue  # another release added or removed it
        elif bound not in ("min", "max") or name in _NOT_THRESHOLDS:
            others.append(name)
        elif now is not None and (was is None or (now > was) == (bound == "min")):
            if _reason_of_limit(name):
                others.append(name)
            else:
                thresholds.append(_Threshold(name, was, now))
    return thresholds, others


def _reason_of_limit(setting: str) -> str | None:
    return _REASON_OF_LIMIT.get(setting) or _REASON_OF_LIMIT.get(setting.rpartition(".")[2])


def _count_explained(output: str, new: Manifest, thresholds: Sequence[_Threshold]) -> Counter[str]:
    """Per stage, the rows that only these thresholds reject."""
    explained = Counter[str]()
    image_limits = {limit.setting: limit.old for limit in thresholds if limit.setting.startswith("images.")}
    columns = ["stage", "reason", "value", "threshold", *["images"] * bool(image_limits)]
    for path in new.tables["signals"].files if thresholds else ():
        if not (file := storage.stat(f"{output}/{path}")):
            continue
        with open_parquet(file) as parquet:
            for rows in parquet.iter_batches(columns=columns):
                flags = np.any([threshold.alone_rejects(rows) for threshold in thresholds], axis=0)
                if image_limits:
                    flags |= _lost_an_image(rows, image_limits)
                explained.update(rows["stage"].filter(flags).to_pylist())
    return explained


def _lost_an_image(rows: pa.RecordBatch, old_limits: Mapping[str, float | None]) -> np.ndarray:
    """Whether each row went at the stage `images`, and has an image that only a tightened limit drops."""
    images = rows["images"].flatten()
    width, height = (images.field(side).to_numpy(zero_copy_only=False) for side in ("width", "height"))
    short, long = np.minimum(width, height), np.maximum(width, height)
    passed_before = {
        "too_small": short >= (old_limits.get("images.min_side", math.inf) or 0),
        "extreme_aspect": long < short * (old_limits.get("images.max_aspect", 0) or math.inf),
        "repeated": "images.max_repeats" in old_limits,
    }
    lost = np.zeros(len(rows), bool)
    for problem, passed in passed_before.items():
        dropped = _as_flags(pc.equal(images.field("problem"), problem)) & passed
        lost[pc.list_parent_indices(rows["images"]).to_numpy()[dropped]] = True
    return lost & _as_flags(pc.equal(rows["stage"], "images"))


def _as_flags(booleans: pa.Array) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def _unexplained_factors(
    before: dict[str, _Step], after: dict[str, _Step], last: str, explained: Counter[str], changed: Sequence[str]
) -> dict[str, float]:
    """Per step up to `last`: its yield with the explained rows put back, as a multiple of what it was."""
    factors, follows_a_change = {}, False
    for name, now in after.items():
        old = before.get(name, _Step(now.unit, 1, 1, Counter()))
        if _is_explained(name, now.reasons - old.reasons, changed):
            follows_a_change = True
        elif now.received and old.survivors:
            # After a changed stage, other rows arrive. A lower yield is then no loss unless more are rejected.
            only_filters = now.received == now.survivors + now.reasons.total()
            unexplained = now.reasons.total() - explained[name]
            is_harmless = follows_a_change and only_filters and unexplained <= old.reasons.total()
            restored = (now.survivors + explained[name]) / now.received / old.rate
            factors[name] = max(now.rate / old.rate, min(restored, 1), is_harmless)
        follows_a_change |= explained[name] > 0
        if name == last:
            break
    return factors


def _is_explained(stage: str, new_rejections: Counter[str], changed: Sequence[str]) -> bool:
    """By settings whose effect on each row cannot be worked out."""

    def most_are(*reasons: str) -> bool:
        return 2 * sum(new_rejections[reason] for reason in reasons) >= new_rejections.total() > 0

    sections = tuple(f"{name}." for name in (stage, *_ACTING_AT.get(stage, ())))
    acts_anywhere = stage in ("process", "rules")  # a plugin's code may read any setting
    reasons = [_reason_of_limit(name) for name in changed if acts_anywhere or f"{name}.".startswith(sections)]
    if most_are("reviewer_rejected", *filter(None, set(reasons))):
        return True
    # A server that fails is at fault, whichever model was chosen.
    return None in reasons and not most_are(*_MODEL_FAILURES, *_BAD_INPUT)


def _describe(name: str, old: _Step | None, now: _Step) -> str:
    if name == _SOURCE and old:
        return f"The source has {now.survivors:,} instead of {old.survivors:,} {now.unit}."
    more = (now.reasons - (old.reasons if old else Counter())).most_common(3)
    reasons = ", ".join(f"{reason} {count:+,}" for reason, count in more)
    was = f" instead of {old.survivors:,}" if old else ""
    return f"The stage {name} leaves {now.survivors:,}{was} {now.unit}{f' ({reasons})' * bool(reasons)}."
