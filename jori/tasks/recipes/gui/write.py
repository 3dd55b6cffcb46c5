"""Joins each group of samples with its decisions, has some translated, and writes its tables."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from jori.infra.concurrency import Limiter
from jori.infra.exchange import Inbox, gather
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Request
from jori.infra.models.service import BadReply
from jori.infra.progress import progress
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.manifest import TableTraits
from jori.schemas.tables import IMAGE, REJECTED
from jori.tasks.data.conversations.conversation import exchange
from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.data.prompts import fill, fill_one_of
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.models import with_client
from jori.tasks.engine.row_groups import RowGroup, load_rows, redraw
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import values_at, with_columns
from jori.tasks.engine.tables import FileSlot, TableSpec, Written, file_slots, join_written, write_tables
from jori.tasks.recipes.gui import verdicts
from jori.tasks.recipes.gui.balance import balance_draw
from jori.tasks.recipes.gui.cross_check import Checked
from jori.tasks.recipes.gui.setup import VERIFIERS, Setup
from jori.tasks.recipes.gui.tables import GUI_KEPT, GUI_SIGNALS

TABLES = {
    "kept": TableSpec(GUI_KEPT, TableTraits(kind="conversations", verifiable=True)),
    "rejected": TableSpec(REJECTED),
    "signals": TableSpec(GUI_SIGNALS),
}
_HANGUL = re.compile("[가-힣]")
_TRANSLATION_TOKENS = 1024
_DETAILS = {
    "off_screen": "Its label lies outside the screenshot.",
    "unverified": "A verifier gave no point, and the other is not near.",
    "surplus": "Its domain has more samples than its weight allows.",
}


class Translation(BaseModel):
    korean: str


class _Job(NamedTuple):
    group: RowGroup
    decisions: Inbox
    highest_draws: Mapping[str, int]
    place: FileSlot


def write_samples(run: Run, setup: Setup, version: str, groups: Sequence[RowGroup], checked: Checked) -> Written:
    where = file_slots(run, version, [group.name for group in groups])
    jobs = [
        _Job(group, decisions, checked.highest_draws, place)
        for group, decisions, place in zip(groups, checked.decisions, where, strict=True)
    ]
    bill = checked.bill.copy()

    async def write_all(client: Client) -> list[Written]:
        asking = Limiter(client.window)

        async def write(job: _Job) -> Written:
            texts = await client.compute(_to_translate, setup, job) if setup.settings.translate.share else []
            korean = await asking.map(partial(_translate, client, setup, bill), texts) if texts else []
            piece = await client.compute(_write, setup, job, dict(zip(texts, korean, strict=True)))
            advance()
            return piece

        with progress("write", len(jobs)) as advance:
            return await Limiter(run.runner.in_flight).map(write, jobs)

    writer = {name: role for name, role in setup.roles.items() if name == "writer"}
    whole = join_written(run.output, version, with_client(run, writer, write_all), TABLES)
    whole.bill, whole.entries = bill, checked.entries
    return whole


async def _translate(client: Client, setup: Setup, bill: Bill, text: str) -> str | None:
    """A sample whose translation fails stays as it is."""
    request = Request("translation", [fill(setup.prompts, "translate", "en", text=text)], _TRANSLATION_TOKENS)
    with suppress(BadReply):
        korean = nfc((await client.ask_for(bill, "writer", request, Translation)).korean.strip())
        return korean if _HANGUL.search(korean) else None
    return None


def _judged(job: _Job) -> pa.Table:
    rows, decided = load_rows(job.place.output, job.group), gather(job.decisions)
    keys, unread = rows["key"].to_numpy(), rows["problem"]
    found = {name: values_at(keys, decided, name) for name in decided.column_names if name != "key"}
    table = with_columns(rows, **found)
    stage, reason = pc.if_else(unread.is_valid(), "read", table["stage"]), pc.coalesce(unread, table["reason"])
    if job.highest_draws:
        pairs = zip(table["domain"].to_pylist(), table["draw"].to_pylist(), strict=True)
        over = np.array([balance_draw(draw) > job.highest_draws.get(domain, 2**64) for domain, draw in pairs], bool)
        surplus = pc.and_(over, stage.is_null())
        stage, reason = pc.if_else(surplus, "balance", stage), pc.if_else(surplus, "surplus", reason)
    explained = pa.array(list(_DETAILS.values())).take(pc.index_in(reason, pa.array(list(_DETAILS))))
    return with_columns(table, stage=stage, reason=reason, detail=pc.coalesce(table["detail"], explained))


def _is_chosen(setup: Setup, draw: int, instruction: str) -> bool:
    share = setup.settings.translate.share
    return share > 0 and redraw(draw, 2) < share * 2**64 and not _HANGUL.search(instruction)


def _to_translate(setup: Setup, job: _Job) -> list[str]:
    table = _judged(job)
    kept = table.select(["draw", "instruction"]).filter(table["stage"].is_null()).to_pydict().values()
    return sorted(
        {instruction for draw, instruction in zip(*kept, strict=True) if _is_chosen(setup, draw, instruction)}
    )


def _write(setup: Setup, job: _Job, korean: Mapping[str, str | None]) -> Written:
    table = _judged(job).combine_chunks()
    table = with_columns(table, images=_images(table), duplicate_of=pa.nulls(len(table), pa.string()))
    rejected = table.filter(table["stage"].is_valid())
    excerpts = [text and default_excerpt([text]) for text in rejected["instruction"].to_pylist()]
    tables = {
        "kept": _conversations(setup, table.filter(table["stage"].is_null()), korean),
        "rejected": with_columns(rejected, excerpt=pa.array(excerpts, pa.string())),
        "signals": table,
    }
    tables = {name: tables[name].select(schema.names).cast(schema) for name, (schema, _) in TABLES.items()}
    return write_tables(job.place, tables)


def _images(table: pa.Table) -> pa.Array:
    """A list of one, or none for a row that could not be read."""
    read = table.filter(has_image := pc.not_equal(table["stage"].fill_null(""), "read"))
    fields = with_columns(read, reference=pc.list_flatten(read["images"])).select(IMAGE.names)
    offsets = np.concatenate([[0], np.cumsum(has_image.to_numpy())]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, fields.to_struct_array().combine_chunks())


def _conversations(setup: Setup, kept: pa.Table, korean: Mapping[str, str | None]) -> pa.Table:
    columns: dict[str, list[Any]] = {"messages": [], "instruction": [], "language": [], "writer": []}
    names = ["draw", "task", "instruction", "target", "action", "space", "max_pixels", "width", "height"]
    for draw, task, instruction, target, action, *space in zip(*kept.select(names).to_pydict().values(), strict=True):
        translated = korean.get(instruction) if _is_chosen(setup, draw, instruction) else None
        text = translated or instruction
        language = "ko" if _HANGUL.search(text) else "en"
        if task == "referring":
            values, answer = {"place": marks.mark(target)}, marks.unmarked(text)
        else:
            values = {"instruction": marks.unmarked(text)}
            answer = _in_unit_space(action, verdicts.extent(*space)) if action else marks.mark(target) if target else ""
            task = "grounding_box" if task == "grounding" and len(target) == 4 else task
        answer = answer or fill(setup.prompts, "not_on_screen", language)
        columns["messages"].append(
            exchange([IMAGE_MARK], fill_one_of(setup.prompts, task, language, draw, **values), answer)
        )
        columns["instruction"].append(text)
        columns["language"].append(language)
        columns["writer"].append(translated and setup.roles["writer"].name)

    def verifier(name: str) -> pa.Array:
        model = (
            setup.roles[name].name
            if name in setup.roles
            else getattr(setup.settings.models, name).name or "predictions"
        )
        return pc.if_else(kept[f"{name}_point"].is_valid(), model, pa.scalar(None, pa.string()))

    images = pa.ListArray.from_arrays(np.arange(len(kept) + 1, dtype=np.int32), kept["location"].combine_chunks())
    made = {name: pa.array(values, GUI_KEPT.field(name).type) for name, values in columns.items()}
    return with_columns(kept, **made, images=images, **{name: verifier(name) for name in VERIFIERS})


def _in_unit_space(action: str, corner: tuple[int, int]) -> str:
    return marks.rewrite(action, lambda place: marks.mark(verdicts.on_screen(place, corner) or place))
