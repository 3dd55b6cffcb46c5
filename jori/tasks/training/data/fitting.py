"""Finishes a plan from a sample of its rows, before any weights load: the split, the pack length and the losses."""

import math
from collections import Counter
from contextlib import suppress

from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.plurals import agreeing
from jori.infra.storage import File
from jori.schemas.train import Method, TrainSettings
from jori.tasks.data.images.find import locate_files
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.content import KeySet, content_of, group_key
from jori.tasks.training.data.datasets import Dataset, all_rows, files_of, sample_rows
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import prefetch_images
from jori.tasks.training.data.lanes import ADVICE, Packer
from jori.tasks.training.data.plan import Plan, PlannedStage, image_references
from jori.tasks.training.data.samples import EncodedRow, RowEncoder, is_gui_sample
from jori.tasks.training.packs import COUNTED_SKIPS

_MAX_LENGTH, _LENGTH_STEP = 32_768, 1024
_FITTING_SHARE, _HEADROOM = 0.99, 1.1  # the headroom is for rows that the sample missed


def fit_to_data(plan: Plan, encoder: Encoder) -> Plan:
    plan = plan.model_copy(deep=True)
    plan.always_trained, plan.image_stamps = _always_trained(plan), _image_stamps(plan)
    for number, stage in enumerate(plan.stages):
        if stage.may_grow:
            stage.max_length = _length_needed(plan, number, encoder)
    return plan


def check_skipped_rows(plan: Plan, encoder: Encoder, settings: TrainSettings) -> None:
    """Per ingredient, since the loss of a small one would hardly show in the whole run's count."""
    for number, stage in enumerate(plan.stages):
        for index, ingredient in enumerate(stage.ingredients):
            rows = [encoded for encoded in _sample(plan, number, index, encoder) if encoded.skipped != "not_checkable"]
            lost = [encoded for encoded in rows if encoded.skipped in COUNTED_SKIPS]
            is_whole, share = len(sample_rows(ingredient.dataset)) == ingredient.dataset.rows, settings.max_skipped
            if len(lost) > (share * len(rows) if is_whole else chance_limit(share, len(rows))):
                reason, detail = Counter((encoded.skipped, encoded.detail) for encoded in lost).most_common(1)[0][0]
                raise UserError(
                    f"Of {len(rows):,} rows tried from {ingredient.dataset.name}, {len(lost):,} would be skipped: "
                    f"{ADVICE[reason].format(detail)} To train without such rows, raise max_skipped."
                )


def chance_limit(share: float, rows: float) -> float:
    """What a random sample of rows can lose by chance, at three standard deviations, if the data loses `share`."""
    return share * rows + 3 * math.sqrt(share * (1 - share) * rows)


def _sample(plan: Plan, number: int, index: int, encoder: Encoder) -> list[EncodedRow]:
    stage = plan.stages[number]
    # A question may always fall back on its chunk, so that is all that has to fit.
    ingredient = stage.ingredients[index].model_copy(update={"context": "chunk"})
    dataset, entries = ingredient.dataset, sample_rows(ingredient.dataset)
    contents = (
        content_of(dataset, stage.method, entry.row) for entry in entries if not is_gui_sample(dataset, entry.row)
    )
    prefetch_images(dataset, [image for content in contents if content for image in content.images])
    row_encoder = RowEncoder(encoder, ingredient, stage.max_length, plan.seed, stage.method, plan.reply_tokens)
    row_encoder = row_encoder._replace(only_required_pages=True)
    return [row_encoder.encode(entry, 0) for entry in entries]


def _length_needed(plan: Plan, number: int, encoder: Encoder) -> int:
    roomy = plan.model_copy(deep=True)
    stage, usual = roomy.stages[number], plan.stages[number].max_length
    stage.max_length = most = max(min(_MAX_LENGTH, encoder.context_length), usual)
    needed = 0
    for index, ingredient in enumerate(stage.ingredients):
        rows = [encoded.samples for encoded in _sample(roomy, number, index, encoder) if encoded.samples]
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
        sizes = _group_sizes(dataset, method)
        room = sizes.total() * (1 + split.share) / 2
        for group in sorted((group for group in sizes if split.draw(group) < split.share), key=split.draw):
            if sizes[group] > room:
                spared.add(group)
            else:
                room -= sizes[group]
    return sorted(spared)


def _group_sizes(dataset: Dataset, method: Method) -> Counter[int]:
    rows = [(entry, content) for entry in sample_rows(dataset) if (content := content_of(dataset, method, entry.row))]
    if not dataset.is_table:
        prefetch_images(dataset, [content.images[0] for _, content in rows if content.images])
    return Counter(group_key(dataset, entry, content) for entry, content in rows)


def held_out_warnings(plan: Plan, encoder: Encoder, trained_before: KeySet) -> list[str]:
    """Says why, for each stage that should have held-out figures and will have none."""
    warnings = []
    for number, stage in enumerate(plan.stages if plan.held_out.share and plan.knows_earlier_rows else ()):
        if Packer(plan, number, None, encoder, excluded=trained_before).next_samples(1)[0]:
            continue
        drawn, skipped = Packer(plan, number, None, encoder).next_samples(1)
        if drawn:
            cause = "the model has already learned all rows that were drawn, or others on their images or documents."
        elif skipped:
            cause = f"all rows that were drawn are skipped as {skipped.most_common(1)[0][0]}."
        else:
            cause = _why_none_is_drawn(stage, plan.held_out.share)
        where = f" in stage {number + 1}" if len(plan.stages) > 1 else ""
        warnings.append(f"No held-out figures are measured{where}, since {cause}")
    return warnings


def _why_none_is_drawn(stage: PlannedStage, share: float) -> str:
    datasets = {ingredient.dataset for ingredient in stage.ingredients}
    sizes = sum((_group_sizes(dataset, stage.method) for dataset in datasets), Counter[int]())
    if len(sizes) == sizes.total():
        return f"held_out.share={share:g} drew no row from so little data. Raise it."
    return (
        f"held_out.share={share:g} drew no row. Rows with the same first image, first question or `document` are held "
        f"out together, and {sizes.total():,} rows of the data form only {len(sizes):,} such "
        f"{agreeing(len(sizes), 'group', 'groups')}. Raise that share, or group the rows by a field `document`."
    )


def users_images(plan: Plan) -> list[File | str]:
    """The image files that users' own files name, or why they are not found. Large datasets are left out."""
    methods = {ingredient.dataset: stage.method for stage in plan.stages for ingredient in stage.ingredients}
    found: list[File | str] = []
    for dataset, method in methods.items():
        references: set[str] = set()
        for _, row in all_rows(files_of(dataset)) if not dataset.is_table and dataset.rows else ():
            with suppress(BadRow):
                references.update(image_references(method, row))
        found += locate_files(dataset.image_root, sorted(references)).values()
    return found


def _image_stamps(plan: Plan) -> str | None:
    """A hash of the stamps of users' images, so that an overwritten image makes another version."""
    stamps = [file.stamp if isinstance(file, File) else file for file in users_images(plan)]
    return fingerprint(stamps) if stamps else None
