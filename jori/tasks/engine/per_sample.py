"""The steps of a recipe that defines `process`: parse each record, find its images, process it, apply the rules."""

import base64
import copy
import inspect
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa
import xxhash

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.schemas.conversations import FULL_CONVERSATIONS
from jori.schemas.interleaved import ColumnSettings
from jori.schemas.manifest import Manifest, TableTraits
from jori.schemas.tables import IMAGE, LAST_IN_ANY_TIE, PARSED, REJECTED, VERDICT, extended
from jori.tasks.data.conversations.conversation import check_turns, stored_columns
from jori.tasks.data.conversations.reader import has_conversation, listed_images, read_conversation
from jori.tasks.data.documents import Picture, holds_images, joined, read_document, read_picture
from jori.tasks.data.fields import as_id
from jori.tasks.data.images.find import ANYWHERE
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.data.readers.formats import is_image_file
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.exclude import checked_uses, exclude_rows
from jori.tasks.engine.images import IMAGE_SOURCE, image_source
from jori.tasks.engine.reread import StoredVersion, mask_tokens, masked_content
from jori.tasks.engine.row_groups import RowGroup, group_rows
from jori.tasks.engine.row_images import check_row_images, image_verdict, load_rows_with_images, store_embedded
from jori.tasks.engine.rules import Rule, apply_rules
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import Images, Reject, Result, Sample, text_of_messages
from jori.tasks.engine.shards import Reader, measure_source, peek_at_source, with_columns
from jori.tasks.engine.tables import FileSlot, TableSpec, Written, file_slots, join_written, write_tables
from jori.tasks.engine.user_steps import Computed, SampleGroup, UserStep, failure, run_user_steps

if TYPE_CHECKING:
    from jori.tasks.engine.recipe import Recipe

PROCESS = "process"
KEPT = extended(FULL_CONVERSATIONS, url=pa.string(), metadata=pa.string())
_PARSED = extended(PARSED, images=pa.list_(IMAGE_SOURCE), content=pa.large_binary())
_ROWS_PER_GROUP = 50_000
_COLUMNS = ColumnSettings()
_CONVERSATION_FIELDS = ("id", "url", "messages", "conversations", "conversation", "tools", "objects")


def stages_of(rules: Sequence[Rule]) -> dict[str, str]:
    return dict.fromkeys(("read", "images", PROCESS, *(rule.stage for rule in rules)), "samples")


def tables_of(rules: Sequence[Rule]) -> dict[str, TableSpec]:
    verdict = extended(VERDICT, images=pa.list_(IMAGE))
    if taken := [rule.signal for rule in rules if rule.signal in verdict.names]:
        raise UserError(f"A signal cannot be named {taken[0]}, which is a column of the signals table.")
    return {
        "kept": TableSpec(KEPT, TableTraits(kind="conversations")),
        "rejected": TableSpec(REJECTED),
        "signals": TableSpec(extended(verdict, **{rule.signal: pa.float64() for rule in rules})),
    }


def check_input(recipe: "Recipe", run: Run) -> None:
    if not hasattr(recipe, "process"):
        raise UserError(f"The recipe {recipe.name} needs a method `process`, or steps of its own.")
    if recipe.roles and not inspect.iscoroutinefunction(recipe.process):
        raise UserError(f"{recipe.name} has model roles, so it needs `async def process(self, sample, models)`.")
    if inspect.iscoroutinefunction(recipe.process) and not recipe.roles:
        raise UserError(f"{recipe.name} has an async `process` but no `roles`. List its models, or use a plain `def`.")
    _check_rules(recipe)
    peek_at_source(run, reader(recipe, run.source), even_unchanged=False)
    if recipe.models:
        from jori.tasks.engine.models import check_servers_for_new_input

        check_servers_for_new_input(run, recipe.models)


def _check_rules(recipe: "Recipe") -> None:
    """`tune` moves a threshold by its setting, without the recipe's code. So the two must be the same."""
    for rule in recipe.rules():
        if (value := recipe.rule(*rule[:3]).threshold) != rule.threshold:
            raise UserError(
                f"The rule {rule.setting} has the threshold {rule.threshold}, but that setting is {value}. Make it "
                "with `self.rule`, and scale the signal instead."
            )


def make_version(recipe: "Recipe", run: Run) -> Manifest:
    measuring = _without_thresholds(recipe)
    measured = run.step(measure_source, run, reader(recipe, run.source))
    groups = run.step(group_rows, run, measured, _ROWS_PER_GROUP)
    images, groups = run.step(check_row_images, run, measured, groups)
    if images.embedded:
        run.step(store_embedded, run, measured, groups, partial(_image_sources, measuring))
    version = recipe.version_id(run, images.digest)
    if made := versions.finished(run.output, version):
        return made
    if run.benchmarks:
        groups = run.step(exclude_rows, run, groups, checked_uses)
    computed = run.step(process_samples, run, measuring, groups)
    written = run.step(write_samples, run, version, groups, computed)
    return run.step(recipe.seal, run, version, written, measured._replace(shards=images.shards))


def _without_thresholds(recipe: "Recipe") -> "Recipe":
    """Results are cached apart from the thresholds, so the code that makes them must not be able to read one."""
    measuring = copy.copy(recipe)
    measuring.settings = recipe.settings.model_copy(deep=True)
    for rule in recipe.rules():
        *sections, name = rule.setting.split(".")
        section = measuring.settings
        for part in sections:
            section = getattr(section, part)
        vars(section).pop(name, None)
    return measuring


def _deciding_settings(measuring: "Recipe") -> Any:
    left_out = measuring.settings.OPERATIONAL | dict.fromkeys(
        ("plugins", "signals", "limit", "shard_mb", "images", "exclude"), True
    )
    return measuring.settings.model_dump(mode="json", exclude=left_out, warnings=False)


def reader(recipe: "Recipe", source: Source) -> Reader:
    measuring = _without_thresholds(recipe)
    code = "\n".join(recipe.source_of("parse"))
    depends_on = (_deciding_settings(measuring), measuring.prompts) if "settings" in code or "prompts" in code else None
    source_output = source.given if source.root == ANYWHERE else None
    parse = partial(_parse_records, measuring, source_output)
    return Reader(parse, partial(_check_opening, parse), (depends_on, source_output))


def _as_source_record(output: str, record: Record) -> Record:
    """A row of an OUTPUT's `kept` has its other fields as JSON, and locations that may be relative to that OUTPUT."""
    if isinstance(row := record.fields, BadRow):
        return record
    own = {name: value for name, value in row.items() if name not in ("metadata", "image_info") and value is not None}
    own["images"] = [location and storage.resolve(output, location) for location in row["images"]]
    return record._replace(fields=orjson.loads(row.get("metadata") or "{}") | own)


def _read(recipe: "Recipe", record: Record) -> tuple[str | None, dict[str, Any], list[Picture]]:
    """A record's id, its content and its images."""
    if isinstance(record.fields, BadRow):
        raise record.fields
    id = as_id(record.fields.get("id"))
    try:
        fields = recipe.parse(dict(record.fields))
        if not isinstance(fields, dict):
            raise TypeError(f"it returned {type(fields).__name__}, not a dict")
    except Reject as rejected:
        raise BadRow(rejected.reason, rejected.detail or "", id) from None
    except Exception as error:
        raise failure("parse", type(recipe), id or f"{record.file}:{record.row}", error) from None
    id = as_id(fields.get("id"))
    try:
        return id, *_read_layout(fields)
    except BadRow as bad:
        raise BadRow(bad.reason, bad.detail, id) from None


def _read_layout(fields: dict[str, Any]) -> tuple[dict[str, Any], list[Picture]]:
    """A conversation, a document, or else a row that has only images and other fields."""
    url = fields["url"] if isinstance(fields.get("url"), str) else None
    if has_conversation(fields):
        conversation = read_conversation(fields)
        content, pictures = stored_columns(conversation), conversation.images
        content["text"] = text_of_messages(content["messages"])
    else:
        try:
            document = read_document(fields, _COLUMNS)
            content = {"text": joined(document.texts), "url": document.url, "metadata": document.metadata}
            if document.pictures:
                return content, document.pictures
            url, fields = document.url, document.metadata
        except BadRow as bad:
            if bad.reason not in ("unknown_layout", "no_text"):
                raise
            content = {}
        # A Hugging Face image folder lists its files under `file_name`.
        file_name = fields.get("file_name")
        listed = list(listed_images(fields).values()) or [file_name] * is_image_file(str(file_name))
        pictures = [read_picture(image) for image in listed]
    others = {name: value for name, value in fields.items() if name not in _CONVERSATION_FIELDS and value is not None}
    images = [picture.source for picture in pictures]
    metadata = {name: value for name, value in others.items() if not holds_images(value, images)}
    return content | {"url": url, "metadata": metadata}, pictures


def reread_sample(recipe: "Recipe", stored: StoredVersion, signals: Mapping[str, Any]) -> dict[str, Any]:
    """As it was before `process`."""
    record, source = stored.source_record(signals), stored.source
    content = _read(recipe, _as_source_record(source.given, record) if source.root == ANYWHERE else record)[1]
    text = {"messages": content["messages"]} if "messages" in content else {"texts": [content.get("text", "")]}
    return masked_content(text | {"metadata": content["metadata"]}, mask_tokens(stored.manifest))


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _parse_records(recipe: "Recipe", source_output: str | None, records: Iterator[Record]) -> pa.Table:
    rows = []
    for record in map(partial(_as_source_record, source_output), records) if source_output else records:
        row = {"source_file": record.file, "source_row": record.row, "content_hash": LAST_IN_ANY_TIE, "images": []}
        try:
            id, fields, pictures = _read(recipe, record)
            content = orjson.dumps(fields, _as_json, orjson.OPT_NON_STR_KEYS)
        except BadRow as bad:
            row |= {"id": bad.id, "problem": bad.reason, "detail": bad.detail or None}
        except orjson.JSONEncodeError as error:
            row |= {"id": id, "problem": "invalid_value", "detail": f"A field cannot be written as JSON: {error}."}
        else:
            images = [image_source(picture.source, picture.url) for picture in pictures]
            content_hash = xxhash.xxh3_64_intdigest(content + repr(images).encode())
            row |= {"id": id, "content_hash": content_hash, "images": images, "content": content}
        rows.append(row)
    return pa.Table.from_pylist(rows, _PARSED)


def _check_opening(parse: Callable[[Iterator[Record]], pa.Table], records: Iterator[Record]) -> None:
    """Any fields may be a plugin's. Only a `parse` that fails at once is refused before the engines start."""
    parse(itertools.islice(records, 1))


def _image_sources(recipe: "Recipe", record: Record) -> list[str | bytes]:
    return [picture.source for picture in _read(recipe, record)[2]]


def process_samples(run: Run, measuring: "Recipe", groups: Sequence[RowGroup]) -> list[Computed]:
    models = measuring.model_key, measuring.roles  # in their order, since `models.ask` takes the first
    key = fingerprint(measuring.revisions["samples"], models, _deciding_settings(measuring))
    step = UserStep(PROCESS, key, measuring.process, _stored_result, roles=measuring.roles)
    sample_groups = [
        SampleGroup(
            group.name,
            min(sum(shard.rows for shard in group.shards), run.settings.limit or sys.maxsize),
            partial(_load_samples, run.output, group),
        )
        for group in groups
    ]
    computed, fresh = run_user_steps(run, [step], measuring.models, sample_groups)
    run.work.measured = max(run.work.measured, fresh[PROCESS])
    return computed


def _load_samples(output: str, group: RowGroup, start: int, stop: int) -> Iterator[Sample]:
    table = load_rows_with_images(output, group)[start:stop]
    for batch in table.select(["id", "problem", "images", "content", "benchmark_overlap"]).to_batches(1024):
        for row in batch.to_pylist():
            if not row["problem"] and not image_verdict(row["images"], row["benchmark_overlap"]):
                content = orjson.loads(row["content"])
                paths = [storage.resolve(output, image["location"]) for image in row["images"]]
                images = Images(paths, [image["hash"] for image in row["images"]])
                text, messages = content.get("text", ""), content.get("messages", [])
                yield Sample(row["id"], text, messages, images, content["url"], content["metadata"])


def _stored_result(sample: Sample, result: Any) -> Any:
    if not isinstance(result, Result):
        raise TypeError(f"it returned {type(result).__name__}, not a jori.Result")
    signals = {name: as_number(sample, value) for name, value in result.signals.items()}
    stored = {"messages": result.messages, "signals": signals, "metadata": result.metadata}
    return orjson.loads(orjson.dumps(stored, _as_json, orjson.OPT_NON_STR_KEYS))


def as_number(sample: Sample, value: Any) -> float | None:
    """JSON has no infinity, so the largest float stands for it. NaN counts as no value."""
    if value is None:
        return None
    if not hasattr(value, "__float__"):
        raise TypeError(f"a signal is {type(value).__name__}, not a number or None")
    return None if math.isnan(number := float(value)) else math.copysign(min(abs(number), 1e308), number)


def write_samples(run: Run, version: str, groups: Sequence[RowGroup], computed: Sequence[Computed]) -> Written:
    slots = file_slots(run, version, [group.name for group in groups])
    written = run.runner.map("write", partial(_write_group, run.recipe.rules()), groups, computed, slots)
    return join_written(run.output, version, written, run.recipe.tables)


def _write_group(rules: Sequence[Rule], group: RowGroup, computed: Computed, slot: FileSlot) -> Written:
    outcomes, specs, bill = computed.outcomes(PROCESS), tables_of(rules), Counter[str]()
    verdicts, rows, texts = [], [], []
    for source in load_rows_with_images(slot.output, group).to_pylist():
        content, row = orjson.loads(source["content"] or "{}"), None
        verdict = (
            {"stage": "read", "reason": source["problem"]}
            if source["problem"]
            else image_verdict(source["images"], source["benchmark_overlap"])
        )
        if verdict is None:
            value, reason, detail, spent = outcomes[source["id"]]
            bill.update(spent)
            try:
                if reason:
                    raise BadRow(reason, detail)  # type: ignore[arg-type]
                row, verdict = _kept_row(source, content, value), _signals_of(rules, source["id"], value)
            except BadRow as bad:
                verdict = {"stage": PROCESS, "reason": bad.reason, "detail": bad.detail}
        verdicts.append(source | verdict)
        rows.append(row)
        texts.append(text_of_messages(row["messages"]) if row else content.get("text"))

    signals = apply_rules(pa.Table.from_pylist(verdicts, specs["signals"].schema), rules)
    is_kept = signals["stage"].is_null().to_pylist()
    excerpts = [text and default_excerpt([text]) for text, stays in zip(texts, is_kept, strict=True) if not stays]
    rejected = signals.select(VERDICT.names).filter(signals["stage"].is_valid())
    tables = {
        "kept": pa.Table.from_pylist([row for row, stays in zip(rows, is_kept, strict=True) if stays], KEPT),
        "rejected": with_columns(rejected, excerpt=pa.array(excerpts, pa.string())),
        "signals": signals,
    }
    return write_tables(slot, tables, bill, computed.entries)


def _signals_of(rules: Sequence[Rule], id: str, result: Mapping[str, Any]) -> dict[str, Any]:
    if lacking := [rule for rule in rules if rule.signal not in result["signals"]]:
        raise UserError(
            f"The rule {lacking[0].setting} judges the signal {lacking[0].signal}, which the Result for the record "
            f"{id!r} lacks. Give it a number, or None."
        )
    return {rule.signal: result["signals"][rule.signal] for rule in rules}


def _kept_row(source: Mapping[str, Any], content: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, Any]:
    """The conversation goes through the reader that training uses, so whatever is kept can be trained on."""
    locations = [image["location"] for image in source["images"]]
    given = {name: content.get(name) for name in ("messages", "tools", "objects")}
    if not (messages := result["messages"] or given["messages"]):
        raise BadRow("no_conversation", "Neither the record nor its Result has messages.")
    conversation = read_conversation(given | {"messages": messages, "images": locations})
    check_turns(conversation.messages)
    if conversation.messages[-1].role != "assistant":
        raise BadRow("bad_turns", "The conversation does not end with a reply.")
    metadata = content["metadata"] | result["metadata"]
    carried = {"images": locations, "url": content["url"], "metadata": orjson.dumps(metadata) if metadata else None}
    return {"id": source["id"], **stored_columns(conversation), **carried}
