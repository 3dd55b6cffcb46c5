"""The tables of the multi-image flow. Each twin is written after its original."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jori.schemas.conversations import FULL_CONVERSATIONS
from jori.schemas.manifest import TableTraits
from jori.schemas.multi_image import MultiImageSettings
from jori.schemas.tables import IMAGE, REJECTED, VERDICT, extended
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.row_images import image_verdict
from jori.tasks.engine.rules import count_reasons
from jori.tasks.engine.tables import FileSlot, TableSpec, Written, tables_from_rows, write_tables
from jori.tasks.recipes.multi_image.exchanges import Exchange
from jori.tasks.recipes.multi_image.originals import is_answerable, original_exchanges
from jori.tasks.recipes.multi_image.replacements import Pool
from jori.tasks.recipes.multi_image.rows import TWIN_SUFFIX, Row, load_table, rows_of
from jori.tasks.recipes.multi_image.twins import Twin, draft_twin

# `method` is null but for a twin. `changed_image` counts from 1 among the images of its original.
_PAIRING = {
    "answerable": pa.bool_(),
    "counterpart": pa.string(),
    "method": pa.string(),
    "turn": pa.int32(),  # the original's question that a twin asks, from 1
    "changed_image": pa.int32(),
    "language": pa.string(),
}
KEPT = extended(FULL_CONVERSATIONS, **_PAIRING, source_file=pa.string(), source_row=pa.int64(), verifier=pa.string())
SIGNALS = extended(
    VERDICT,
    twin=pa.bool_(),  # made by this flow
    **_PAIRING,
    images=pa.list_(IMAGE),
    luck=pa.float64(),  # a row is drawn for a twin if this is under `share`; null if it never is
    # These four describe the first multiple-choice question. Places count from 1, and are null for no option.
    options=pa.int32(),
    right_option=pa.int32(),
    none_option=pa.int32(),
    shortened=pa.bool_(),  # whether it lost an option
    check=pa.string(),  # the verifier's reasoning
)
TABLES = {
    "kept": TableSpec(KEPT, TableTraits(kind="conversations", verifiable=True, evaluation_layout="twins")),
    "rejected": TableSpec(REJECTED),
    "signals": TableSpec(SIGNALS),
}


Columns = dict[str, Any]


def write_group(
    recipe: Recipe[MultiImageSettings],
    pool: Pool,
    job: tuple[RowGroup, FileSlot],
    verified: Sequence[tuple[str, Twin, Counter[str]]] | None = None,
) -> Written:
    """`verified` has each twin with its row's id and its bill. Without a verifier, this drafts the twins itself."""
    group, slot = job
    twins = {id: twin for id, twin, _ in verified or ()}
    rows: list[tuple[str, Columns]] = []
    for row in rows_of(load_table(slot.output, group)):
        twin = None
        if row.luck < recipe.settings.share and row.may_get_twin:
            twin = draft_twin(recipe, pool, row) if verified is None else twins[row.id]
        for columns in _usable(recipe, row, twin) if row.is_usable else [_unusable(row)]:
            rows.append(("signals", columns))
            if columns.get("stage"):
                rows.append(("rejected", columns))
            else:
                rows.append(("kept", columns | {"images": [image["location"] for image in columns["images"]]}))
    tables = tables_from_rows(rows, TABLES)
    written = write_tables(slot, tables, sum((bill for *_, bill in verified or ()), Counter()))
    written.reasons = count_reasons(with_units(tables["signals"]))
    return written


def with_units(signals: pa.Table) -> pa.Table:
    return signals.append_column("unit", pc.if_else(signals["twin"], "twins", "rows"))


def _origin(row: Row) -> Columns:
    return {"id": row.id, "source_file": row.source_file, "source_row": row.source_row, "twin": False}


def _unusable(row: Row) -> Columns:
    if row.problem:
        return _origin(row) | {"stage": "read", "reason": row.problem, "detail": row.detail}
    excerpt = default_excerpt([row.sample.turns[0].question])
    return _origin(row) | {
        **(image_verdict(row.images, row.benchmark_overlap) or {}),
        "images": row.images,
        "excerpt": excerpt,
    }


def _usable(recipe: Recipe[MultiImageSettings], row: Row, twin: Twin | None) -> Iterator[Columns]:
    sample = row.sample
    if sample.unchanged:
        conversation, order = sample.unchanged, list(range(len(row.images)))
    else:
        exchanges = original_exchanges(recipe, row)
        conversation = _conversation(sample.system, exchanges)
        order = [number for exchange in exchanges for number in exchange.images]
    yield (
        _origin(row)
        | conversation
        | {
            "images": [row.images[number] for number in order],
            "answerable": is_answerable(sample),
            "counterpart": row.id + TWIN_SUFFIX if twin and not twin.stage else sample.counterpart,
            "method": sample.method,
            "language": row.language,
            "luck": row.luck if row.may_get_twin else None,
        }
    )
    if twin:
        question = twin.exchange.question if twin.exchange else sample.turns[0].question
        yield (
            _origin(row)
            | twin._asdict()
            | _conversation(sample.system, [twin.exchange] if twin.exchange else [])
            | {
                "id": row.id + TWIN_SUFFIX,
                "twin": True,
                "answerable": False,
                "counterpart": row.id,
                "changed_image": None if twin.changed is None else order.index(twin.changed) + 1,
                "luck": row.luck,
                "verifier": recipe.models["verifier"].name if recipe.models else None,
                "excerpt": twin.stage and default_excerpt([question]),
            }
        )


def _conversation(system: str | None, exchanges: Sequence[Exchange]) -> Columns:
    messages = [{"role": "system", "content": system}] if system else []
    for exchange in exchanges:
        messages += [{"role": "user", "content": exchange.question}, {"role": "assistant", "content": exchange.answer}]
    shape = next((exchange.shape._asdict() for exchange in exchanges if exchange.shape), {})
    return {"messages": messages} | shape
