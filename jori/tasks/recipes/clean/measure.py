"""What is cached of each row: its masked columns, the signals of its text, and its signature for dedup."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.tables import LAST_IN_ANY_TIE, PARSED, SIGNATURE, extended
from jori.tasks.data.captions import check_columns
from jori.tasks.data.conversations.reader import has_conversation
from jori.tasks.data.images.near_copies import FINGERPRINT_REVISION
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.earlier import sign_texts, signature_column
from jori.tasks.engine.images import FINGERPRINTED_SOURCE, image_source
from jori.tasks.engine.samples import messages_of_row, text_of_row
from jori.tasks.engine.shards import Reader, with_columns
from jori.tasks.recipes.clean.answers import Answer, AnswerSignals, answers_of, measure_answers, without_thinking
from jori.tasks.recipes.clean.rows import CAPTION_PROMPTS, Layout, Reading, read_rows

TEXT_SIGNALS = (*AnswerSignals._fields, "language_score")
_ROWS_AT_ONCE = 2000
_LANGUAGE_CHARS, _MIN_LANGUAGE_LETTERS = 2000, 15
_SENTENCE_MARKS = re.compile(r"(?<![.,!?;:。？！])[.,!?;:。？！]++(?=\s|$)")
# MinHash passes over these, yet an answer with another number, sign or box is another answer.
_NUMBERS_AND_SYMBOLS = re.compile(r"-?\d+|[^\w\s.,!?;:'\"“”‘’()*。，？！-]")
_NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|<[^<>\n]{1,40}>|https?://\S+|\[[A-Z_]+\]|[\d_]+", re.DOTALL)


def reader(reading: Reading, language: str | None) -> Reader:
    layout = reading.layout.schema.to_string(), reading.layout.output, reading.layout.drops_test_rows
    depends_on = layout, reading[1:], language, FINGERPRINT_REVISION
    return Reader(partial(measure_records, reading, language), partial(_check_opening, reading), depends_on)


def _schema(layout: Layout) -> pa.Schema:
    columns = pa.struct([field for field in layout.schema if field.name not in ("id", "images")])
    described = extended(PARSED, id_suffix=pa.string(), images=pa.list_(FINGERPRINTED_SOURCE), columns=columns)
    return extended(described, **dict.fromkeys(TEXT_SIGNALS, pa.float64()), exact_hash=pa.uint64(), signature=SIGNATURE)


def measure_records(reading: Reading, language: str | None, records: Iterator[Record]) -> pa.Table:
    schema, rows = _schema(reading.layout), (row for record in records for row in _described(reading, record))
    tables = [schema.empty_table()]
    for batch in batches(rows, lambda _: 1, _ROWS_AT_ONCE):
        texts = [row.pop("compared", "") for row in batch]
        table = with_columns(pa.Table.from_pylist(batch, schema), signature=signature_column(sign_texts(texts)))
        if language:
            table = with_columns(
                table, language_score=_language_scores([row.get("prose", "") for row in batch], language)
            )
        tables.append(table.cast(schema))
    return pa.concat_tables(tables)


def _described(reading: Reading, record: Record) -> Iterator[dict[str, Any]]:
    place = {"source_file": record.file, "source_row": record.row}
    try:
        rows = read_rows(reading, record)
    except BadRow as bad:
        problem = {"problem": bad.reason, "detail": bad.detail or None, "content_hash": LAST_IN_ANY_TIE}
        yield place | problem | {"id": bad.id, "images": []}
        return
    images = [
        image_source(picture.source, picture.url, private=True, fingerprints=True) for picture in rows[0].pictures
    ]
    for row in rows:
        answers = list(answers_of(messages_of_row(row.columns))) if "messages" in row.columns else []
        compared, exact_hash = compared_parts(row.columns, reading.caption_prompt)
        # Without the images' references, which may hold personal data: this hash can end up in an id.
        content_hash = xxhash.xxh3_64_intdigest(compared.encode(), exact_hash)
        yield {
            **place,
            **(measure_answers(answers, bool(row.columns.get("tools")))._asdict() if answers else {}),
            "id": row.id,
            "id_suffix": row.id_suffix,
            "content_hash": content_hash,
            "images": images,
            "columns": row.columns,
            "exact_hash": exact_hash,
            "compared": compared,
            "prose": _prose(answers) if answers else compared,
        }


def compared_parts(columns: Mapping[str, Any], caption_prompt: str | None) -> tuple[str, int]:
    """The text of which duplicates have nearly the same, and a hash of all that must be equal in them.

    Questions must be equal, since two long ones from one template may differ only in the word that matters.
    """
    if "messages" not in columns:
        return nfc(text_of_row(columns)), 0
    answers, exact = [], [columns.get("tools") or "", str(columns.get("objects") or "")]
    for turn in [*messages_of_row(columns), *columns.get("rejected", ())]:
        if turn["role"] == "assistant":
            answers.append(turn["content"])
            exact += [*_NUMBERS_AND_SYMBOLS.findall(turn["content"]), str(turn.get("tool_calls") or "")]
            exact.append("" if turn.get("weight") in (None, 1) else str(turn["weight"]))
        else:
            question = turn["content"].replace(IMAGE_MARK, " ").strip()
            is_added = question == caption_prompt or question in CAPTION_PROMPTS.values()
            exact.append("" if is_added else " ".join(_SENTENCE_MARKS.sub("", nfc(question).casefold()).split()))
    if "rejected" in columns:  # the same prompt and chosen reply with another rejected one is another pair
        exact += [turn["content"] for turn in columns["rejected"]]
    return nfc("\n\n".join(answers)), xxhash.xxh3_64_intdigest("\0".join(exact).encode())


def _prose(answers: Sequence[Answer]) -> str:
    """Answers such as "B" or a box are in no language, so then the questions tell."""
    text = " ".join(without_thinking(answer.text) for answer in answers)
    return text if len(text) >= _MIN_LANGUAGE_LETTERS else " ".join([text, *(answer.question for answer in answers)])


def _language_scores(texts: Iterable[str], language: str) -> pa.Array:
    from jori.tasks.data.text import tokens  # Numba takes a while to import, and only workers need it
    from jori.tasks.data.text.language import score_language

    prose = [" ".join(_NOT_PROSE.sub(" ", nfc(text[:_LANGUAGE_CHARS])).split()) for text in texts]
    is_too_short = np.array([sum(map(str.isalpha, text)) < 4 for text in prose])
    return pa.array(score_language(tokens.pack(prose), language), mask=is_too_short)


def _lacks_a_mapping(fields: dict[str, Any], bad: BadRow) -> bool:
    """A VQA table has a question that is recognised, and its answers under a name that is not."""
    return bad.reason == "unknown_layout" or (bad.reason == "no_answer" and not has_conversation(fields))


def _check_opening(reading: Reading, records: Iterator[Record]) -> None:
    """A file that opens with nothing but rows in no known layout is the wrong file, or needs its columns mapped."""
    unknown: list[Record] = []
    for record in itertools.islice(check_columns(records, reading.columns), 1000):
        try:
            read_rows(reading, record)
        except BadRow as bad:
            if isinstance(record.fields, dict) and _lacks_a_mapping(record.fields, bad):
                unknown.append(record)
                continue
            if isinstance(record.fields, BadRow):
                continue
        return
    if unknown and isinstance(fields := unknown[0].fields, dict):
        raise UserError(
            f"{unknown[0].file} holds neither captions nor conversations in a layout that jori knows. Its fields are: "
            f"{', '.join(map(str, list(fields)[:30]))}. Name them with --set columns.image=FIELD and --set "
            "columns.text=FIELD, and for questions and answers also --set columns.question=FIELD. "
            "For documents, use `jori run interleaved`."
        )
