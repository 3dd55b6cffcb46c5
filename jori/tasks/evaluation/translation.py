"""A GUI benchmark in another language: its instructions are translated, and its screenshots and targets stay."""

import re
from collections.abc import Sequence

import pyarrow as pa

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.models.requests import Request
from jori.infra.models.service import BadReply
from jori.schemas.benchmarks import Benchmark
from jori.tasks.data.documents import normalised
from jori.tasks.data.prompts import Prompts, fill
from jori.tasks.data.readers.records import Part
from jori.tasks.evaluation.items import Item
from jori.tasks.evaluation.rows import records
from jori.tasks.evaluation.sources import find_files

TRANSLATIONS = pa.schema(dict.fromkeys(("benchmark", "id", "language", "original", "translation"), pa.string()))
_LANGUAGES = {"ko": ("Korean", "[가-힣]"), "ja": ("Japanese", "[ぁ-ヿ一-鿿]"), "zh": ("Chinese", "[一-鿿]")}
_MAX_TOKENS = 512


def to_translate(items: list[Item], given: Benchmark) -> list[Item]:
    """Each gets its language, and its translation if `translations` has one."""
    if not given.translate:
        if given.translations:
            raise UserError("`translations` needs their language. Add it, as in translate=ko.")
        return items
    if not all(item.target for item in items):
        raise UserError(
            f"Only a GUI benchmark can be translated, since the answers of {given.source} would change too."
        )
    known = _given_translations(given.translations, given.translate) if given.translations else {}
    return [item._replace(language=given.translate, translation=known.get(item.question, "")) for item in items]


def _given_translations(source: str, language: str) -> dict[str, str]:
    if manifest := versions.manifest_if_output(source := storage.absolute(source)):
        table = manifest.tables.get("translations")
        files = [storage.stat(f"{source}/{name}") for name in (table.files if table else ())]
        parts = [Part("parquet", (file.path,), (file,)) for file in files if file]
    else:
        parts = find_files(source, "").parts
    known = {}
    for part in parts:
        for number, fields in records(part):
            texts = [fields.get(name) for name in ("original", "translation")] if isinstance(fields, dict) else [None]
            if not isinstance(fields, dict) or not all(isinstance(text, str) and text.strip() for text in texts):
                raise UserError(f"Row {number:,} of {part.files[0].path} lacks a text in `original` or `translation`.")
            if (fields.get("language") or language) == language:
                original, translation = (normalised(str(text)).strip() for text in texts)
                known[original] = translation
    if not known:
        raise UserError(f"{source} has no translations into {language}.")
    return known


def translation_request(prompts: Prompts, item: Item) -> Request:
    """Without the screenshot, from which a translator could add hints to where the target is."""
    text = fill(prompts, "translate", "en", language=_LANGUAGES[item.language][0], instruction=item.question)
    return Request("translation", [text], _MAX_TOKENS, must_be_unhindered=True)


def checked_translation(item: Item, reply: str) -> str:
    text, (name, letters) = normalised(reply).strip(), _LANGUAGES[item.language]
    if not re.search(letters, text):
        raise BadReply("not_translated", f"The reply is not in {name}.")
    if text.count("\n") > item.question.count("\n") or len(text) > 3 * len(item.question) + 40:
        raise BadReply("not_translated", "The reply holds more than the translation.")
    if set(re.findall(r"[0-9]{2,}", item.question)) - set(re.findall(r"[0-9]+", text)):
        raise BadReply("not_translated", "The reply lacks a number that the instruction has.")
    return text


def translations_table(items: Sequence[Item], asked: Sequence[str]) -> pa.Table:
    rows = [
        dict(zip(TRANSLATIONS.names, (item.benchmark, item.id, item.language, item.question, text), strict=True))
        for item, text in zip(items, asked, strict=True)
        if item.language
    ]
    return pa.Table.from_pylist(rows, TRANSLATIONS)
