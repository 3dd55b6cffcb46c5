"""The tables of the gui flow, and how a group is written. A place is [x, y] or [x1, y1, x2, y2], from the top left."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.exchange import Inbox, gather
from jori.schemas.conversations import CONVERSATIONS, IMAGE_MARK
from jori.schemas.gui import GuiSettings
from jori.schemas.manifest import TableTraits
from jori.schemas.tables import IMAGE, PARSED, REJECTED, VERDICT, extended
from jori.tasks.data.conversations.conversation import exchange
from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.data.prompts import fill, fill_one_of
from jori.tasks.engine.exclude import reject_overlaps
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import RowGroup, load_rows, redraw
from jori.tasks.engine.rules import with_verdicts
from jori.tasks.engine.shards import values_at, with_columns
from jori.tasks.engine.tables import FileSlot, TableSpec, Written, write_tables
from jori.tasks.recipes.gui.decide import VERIFIERS, extent_of, reject_surplus
from jori.tasks.recipes.gui.histories import with_histories
from jori.tasks.recipes.gui.planning import (
    EPISODE_COLUMNS,
    STEP_TYPE,
    EpisodeFields,
    action_in_unit_space,
    planning_prompt,
    planning_turns,
    steps_in_unit_space,
)
from jori.tasks.recipes.gui.questions import NO_STEP_INSTRUCTION

PLACE = pa.list_(pa.float64())

# A question as it was read, in the step cache. `target`, and the marks in `action`, are still in `space`.
GUI_SAMPLES = extended(
    PARSED.insert(1, pa.field("id_suffix", pa.string())),  # tells the questions of one row apart
    dataset=pa.string(),
    image_root=pa.string(),
    images=pa.list_(pa.string()),  # its one screenshot, as the source names it
    task=pa.string(),  # grounding, action or referring
    domain=pa.string(),
    instruction=pa.string(),  # for referring, the description that is its answer
    target=PLACE,
    action=pa.string(),
    space=pa.string(),  # 0-1, pixels or resized
    max_pixels=pa.int64(),
    unchecked=pa.string(),  # why there is nothing to cross-check
    # For the check of a whole file's coordinates: the label as the file has it, how that was read, and the size that
    # the row gives its screenshot.
    written=PLACE,
    written_space=pa.string(),
    written_box=pa.string(),
    stated_size=pa.list_(pa.float64()),
    **EPISODE_COLUMNS,
    masked_step=STEP_TYPE,
    source_step=pa.int32(),
)

# From here on, places run from 0 to 1. `type` is A, B, C, D or A/C, and null if the sample was not classified.
_SAMPLE = {
    "dataset": pa.string(),
    "task": pa.string(),
    "domain": pa.string(),
    "instruction": pa.string(),
    "target": PLACE,
    "type": pa.string(),
    "unchecked": pa.string(),
}
GUI_KEPT = extended(
    CONVERSATIONS,
    **_SAMPLE,
    width=pa.int32(),
    height=pa.int32(),
    language=pa.string(),
    source_file=pa.string(),
    first=pa.string(),
    second=pa.string(),
    writer=pa.string(),
    **EPISODE_COLUMNS,
)
# `audited` marks the random share on which both verifiers are always asked, so it alone gives unbiased shares of A
# and C. A point is null if its verifier was not asked, and empty if it gave none. `opens_image` is true for one sample
# of each screenshot in each dataset, task and domain, for counting images.
GUI_SIGNALS = extended(
    VERDICT,
    **_SAMPLE,
    images=pa.list_(IMAGE),
    opens_image=pa.bool_(),
    action=pa.string(),
    std=pa.float64(),
    entropy=pa.float64(),
    audited=pa.bool_(),
    first_point=PLACE,
    second_point=PLACE,
    distance=pa.float64(),  # of the nearer point from the label; 0 inside a box
)
TABLES = {
    "kept": TableSpec(GUI_KEPT, TableTraits(kind="conversations", verifiable=True, group_by="episode")),
    "planning": TableSpec(GUI_KEPT, TableTraits(kind="conversations", verifiable=True, group_by="episode")),
    "rejected": TableSpec(REJECTED),
    "signals": TableSpec(GUI_SIGNALS),
}
HANGUL = re.compile("[가-힣]")
_DETAILS = {
    "off_screen": "Its label lies outside the screenshot.",
    "unverified": "A verifier gave no point, and the other is not near.",
    "surplus": "Its domain has more samples than its weight allows.",
}


class WriteJob(NamedTuple):
    group: RowGroup
    decisions: Inbox
    histories: Inbox
    first_surplus: Mapping[str, int]
    slot: FileSlot


class Translated(NamedTuple):
    instruction: str
    korean: str | None  # None if the translation failed
    bill: Counter[str]


def _decided_rows(job: WriteJob) -> pa.Table:
    rows, decided = load_rows(job.slot.output, job.group), gather(job.decisions)
    keys, unread = rows["key"].to_numpy(), rows["problem"]
    found = {name: values_at(keys, decided, name) for name in decided.column_names if name != "key"}
    found.update(
        stage=pc.if_else(unread.is_valid(), "read", found["stage"]), reason=pc.coalesce(unread, found["reason"])
    )
    table, copy = reject_overlaps(with_columns(rows, **found), rows["benchmark_overlap"]), rows["near_copy"]
    table = with_verdicts(table, copy.is_valid().to_numpy(), {"stage": "dedup", "reason": "near_copy", "detail": copy})
    table = reject_surplus(table, job.first_surplus)
    details = pa.array(list(_DETAILS.values())).take(pc.index_in(table["reason"], pa.array(list(_DETAILS))))
    return with_columns(table, detail=pc.coalesce(table["detail"], details))


def _is_translated(share: float, draw: int, instruction: str) -> bool:
    return share > 0 and redraw(draw, 2) < share * 2**64 and not HANGUL.search(instruction)


def instructions_to_translate(share: float, job: WriteJob) -> list[str]:
    table = _decided_rows(job)
    kept = table.select(["draw", "instruction"]).filter(table["stage"].is_null()).to_pydict().values()
    return sorted({text for draw, text in zip(*kept, strict=True) if _is_translated(share, draw, text)})


def write_group(recipe: Recipe[GuiSettings], job: WriteJob, translations: Sequence[Translated] = ()) -> Written:
    korean = {translation.instruction: translation.korean for translation in translations}
    table = with_histories(_decided_rows(job), job.histories).combine_chunks()
    table = with_columns(
        table, images=_images(table), action=_actions(table), duplicate_of=pa.nulls(len(table), pa.string())
    )
    rejected = table.filter(table["stage"].is_valid())
    excerpts = [text and default_excerpt([text]) for text in rejected["instruction"].to_pylist()]
    kept = table.filter(table["stage"].is_null())
    episodes = _episodes(kept)
    kept = _conversations(recipe, kept, episodes, korean)
    tables = {
        "kept": kept,
        "planning": _planning(recipe, kept, episodes),
        "rejected": with_columns(rejected, excerpt=pa.array(excerpts, pa.string())),
        "signals": table,
    }
    tables = {name: tables[name].select(schema.names).cast(schema) for name, (schema, _) in TABLES.items()}
    bill: Counter[str] = Counter()
    for translation in translations:
        bill.update(translation.bill)
    return write_tables(job.slot, tables, bill)


def _images(table: pa.Table) -> pa.Array:
    """A list of one, or none for a row that could not be read."""
    read = table.filter(has_image := pc.not_equal(table["stage"].fill_null(""), "read"))
    fields = with_columns(read, reference=pc.list_flatten(read["images"])).select(IMAGE.names)
    offsets = np.concatenate([[0], np.cumsum(has_image.to_numpy())]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, fields.to_struct_array().combine_chunks())


def _actions(table: pa.Table) -> pa.Array:
    """With their places from 0 to 1. Null where the screenshot's size is not known."""
    actions: list[str | None] = [None] * len(table)
    known = pc.and_(table["action"].is_valid(), table["width"].is_valid()).to_numpy()
    columns = table.select(["action", "space", "max_pixels", "width", "height"]).filter(known).to_pydict().values()
    for index, action, *space in zip(np.flatnonzero(known), *columns, strict=True):
        with suppress(ValueError):  # a screenshot that is too thin to be resized, and so was rejected
            actions[index] = action_in_unit_space(action, extent_of(*space))
    return pa.array(actions, pa.string())


def _episodes(kept: pa.Table) -> dict[int, EpisodeFields]:
    """By row, for those that have a goal, with their places from 0 to 1."""
    has_goal = kept["goal"].is_valid()
    columns = kept.select(["space", "max_pixels", "width", "height", *EpisodeFields._fields]).filter(has_goal)
    episodes = {}
    for index, *values in zip(np.flatnonzero(has_goal.to_numpy()).tolist(), *columns.to_pydict().values(), strict=True):
        extent, fields = extent_of(*values[:4]), EpisodeFields._make(values[4:])
        assert fields.masked_step
        *previous, current = steps_in_unit_space([*(fields.previous_steps or ()), fields.masked_step], extent)
        episodes[index] = fields._replace(previous_steps=fields.previous_steps and previous, masked_step=current)
    return episodes


def _language(text: str) -> str:
    return "ko" if HANGUL.search(text) else "en"


def _conversations(
    recipe: Recipe[GuiSettings], kept: pa.Table, episodes: Mapping[int, EpisodeFields], korean: Mapping[str, str | None]
) -> pa.Table:
    columns: dict[str, list[Any]] = {"messages": [], "instruction": [], "language": [], "writer": []}
    columns["previous_steps"] = [
        episodes[index].previous_steps if index in episodes else None for index in range(len(kept))
    ]
    share = recipe.settings.translate.share
    names = ["draw", "task", "instruction", "target", "action", "unchecked"]
    rows = zip(*kept.select(names).to_pydict().values(), strict=True)
    for index, (draw, task, instruction, target, action, unchecked) in enumerate(rows):
        translated = korean.get(instruction) if _is_translated(share, draw, instruction) else None
        text = translated or instruction
        language = _language(text)
        if unchecked == NO_STEP_INSTRUCTION and (fields := episodes.get(index)) and fields.masked_step:
            prompt = planning_prompt(recipe.prompts, language, marks.unmarked(text), fields)
            answer = fields.masked_step["action"]
        elif task == "referring":
            prompt = fill_one_of(recipe.prompts, task, language, draw, place=marks.mark(target))
            answer = marks.unmarked(text)
        else:
            task = "grounding_box" if task == "grounding" and len(target) == 4 else task
            prompt = fill_one_of(recipe.prompts, task, language, draw, instruction=marks.unmarked(text))
            answer = action or (marks.mark(target) if target else "")
        answer = answer or fill(recipe.prompts, "not_on_screen", language)
        columns["messages"].append(exchange([IMAGE_MARK], prompt, answer))
        columns["instruction"].append(text)
        columns["language"].append(language)
        columns["writer"].append(translated and recipe.models["writer"].name)

    def verifier_names(name: str) -> pa.Array:
        role = recipe.models.get(name) or getattr(recipe.settings.models, name)
        model = role.name or "predictions"
        return pc.if_else(kept[f"{name}_point"].is_valid(), model, pa.scalar(None, pa.string()))

    images = pa.ListArray.from_arrays(np.arange(len(kept) + 1, dtype=np.int32), kept["location"].combine_chunks())
    made = _as_kept_columns(columns)
    return with_columns(kept, **made, images=images, **{name: verifier_names(name) for name in VERIFIERS})


def _planning(recipe: Recipe[GuiSettings], kept: pa.Table, episodes: Mapping[int, EpisodeFields]) -> pa.Table:
    """The kept steps again, asked by their goal and history. They are never translated."""
    columns: dict[str, list[Any]] = {"messages": [], "instruction": [], "language": [], "writer": [], "task": []}
    for fields in episodes.values():
        assert fields.goal and fields.masked_step
        language = _language(fields.goal)
        messages = exchange([IMAGE_MARK], *planning_turns(recipe.prompts, language, fields))
        values = messages, fields.masked_step["instruction"], language, None, "planning"
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    steps = kept.take(pa.array(list(episodes), pa.int64()))
    masked = cache(partial(mask_reference, tokens=recipe.settings.pii.chosen_tokens))
    columns |= {name: list(map(masked, steps[name].to_pylist())) for name in ("dataset", "source_file")}
    return with_columns(steps, **_as_kept_columns(columns))


def _as_kept_columns(columns: Mapping[str, list[Any]]) -> dict[str, pa.Array]:
    return {name: pa.array(values, GUI_KEPT.field(name).type) for name, values in columns.items()}
