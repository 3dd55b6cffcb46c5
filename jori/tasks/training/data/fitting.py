"""Finishes a plan from a sample of its rows, before any weights load: the split, the pack length and the losses."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.storage import File
from jori.schemas.train import HeldOutSettings, TrainSettings
from jori.tasks.data.images.find import locate_files
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.content import content_of, group_key
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.files import all_rows, files_of
from jori.tasks.training.data.images import look_ahead
from jori.tasks.training.data.lanes import ADVICE, Feed
from jori.tasks.training.data.order import Order, Place
from jori.tasks.training.data.plan import Plan, image_references
from jori.tasks.training.data.samples import Made
from jori.tasks.training.packs import LOSSES

_SAMPLED_ROWS = 256
_MOST_LENGTH, _LENGTH_STEP = 32_768, 1024
_FITTING_SHARE, _HEADROOM = 0.99, 1.1  # the headroom is for rows that the sample missed


def fit_to_data(plan: Plan, encoder: Encoder) -> Plan:
    plan = plan.model_copy(deep=True)
    plan.always_trained, plan.image_stamps = _always_trained(plan), _image_stamps(plan)
    for number, stage in enumerate(plan.stages):
        if stage.may_grow:
            stage.max_length = _length_needed(plan, number, encoder)
    return plan


def check_losses(plan: Plan, encoder: Encoder, settings: TrainSettings) -> None:
    """Per ingredient, since the loss of a small one would hardly show in the whole run's count."""
    for number, stage in enumerate(plan.stages):
        for index, ingredient in enumerate(stage.ingredients):
            rows = [made for made in _sample(plan, number, index, encoder) if made.skipped != "not_checkable"]
            lost = [made for made in rows if made.skipped in LOSSES]
            if len(lost) > settings.max_skipped * len(rows):
                reason, detail = Counter((made.skipped, made.detail) for made in lost).most_common(1)[0][0]
                raise UserError(
                    f"Of {len(rows):,} rows tried from {ingredient.dataset.name}, {len(lost):,} would be skipped: "
                    f"{ADVICE[reason].format(detail)} To train without such rows, raise max_skipped."
                )


def _sample(plan: Plan, stage: int, ingredient: int, encoder: Encoder) -> Iterator[Made]:
    undivided = plan.model_copy(update={"lanes": 1, "held_out": HeldOutSettings(share=0)})
    feed = Feed(undivided, stage, ingredient, 0, encoder)
    # A question may always fall back on its chunk, so that is all that has to fit.
    feed.maker = feed.maker._replace(ingredient=feed.ingredient.model_copy(update={"context": "chunk"}))
    return (made for _, made in itertools.islice(feed.epoch(most_windows=1), _SAMPLED_ROWS))


def _length_needed(plan: Plan, number: int, encoder: Encoder) -> int:
    roomy = plan.model_copy(deep=True)
    stage, usual = roomy.stages[number], plan.stages[number].max_length
    stage.max_length = most = max(min(_MOST_LENGTH, encoder.context_length), usual)
    needed = 0
    for index, ingredient in enumerate(stage.ingredients):
        rows = [made.samples for made in _sample(roomy, number, index, encoder) if made.samples]
        if ingredient.dataset.traits.kind == "documents":  # a document is split, but not within an image
            lengths = [image.tokens for samples in rows for sample in samples for image in sample.images]
        else:
            reply = plan.reply_tokens if stage.method == "grpo" else 0
            lengths = [sum(len(sample.tokens) for sample in samples) + reply for samples in rows]
        if lengths:
            needed = max(needed, sorted(lengths)[math.ceil(_FITTING_SHARE * len(lengths)) - 1])
    return usual if needed <= usual else min(math.ceil(needed * _HEADROOM / _LENGTH_STEP) * _LENGTH_STEP, most)


def _always_trained(plan: Plan) -> list[int]:
    """A dataset of a few groups could be held out whole by chance. It keeps at least half of its expected rows."""
    split, spared = plan.split, set[int]()
    methods = {ingredient.dataset: stage.method for stage in plan.stages for ingredient in stage.ingredients}
    for dataset, method in methods.items() if split.share else ():
        order = Order(dataset, (split.seed,), 0, 1)
        entries = next((order.rows(*start[:3]) for start in order.windows_from(Place())), [])[:_SAMPLED_ROWS]
        rows = [(entry, content) for entry in entries if (content := content_of(dataset, method, entry.row))]
        if not dataset.is_table:
            look_ahead(dataset, [content.images[0] for _, content in rows if content.images])
        sizes = Counter(group_key(dataset, entry, content) for entry, content in rows)
        room = len(rows) * (1 + split.share) / 2
        for group in sorted((group for group in sizes if split.draw(group) < split.share), key=split.draw):
            if sizes[group] > room:
                spared.add(group)
            else:
                room -= sizes[group]
    return sorted(spared)


def _image_stamps(plan: Plan) -> str | None:
    """So that other pixels make another version. Files too large to count beforehand go without."""
    methods = {ingredient.dataset: stage.method for stage in plan.stages for ingredient in stage.ingredients}
    stamps = []
    for dataset, method in methods.items():
        references: set[str] = set()
        for _, row in all_rows(files_of(dataset)) if not dataset.is_table and dataset.rows else ():
            with suppress(BadRow):
                references.update(image_references(method, row))
        files = locate_files(dataset.image_root, sorted(references))
        stamps += [file.stamp if isinstance(file, File) else file for file in files.values()]
    return fingerprint(stamps) if stamps else None
