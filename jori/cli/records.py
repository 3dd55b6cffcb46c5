"""`jori show OUTPUT ID`: one record, its signals, and why it was kept or rejected.

What is printed goes by a record's columns and not by its flow, so a new flow needs nothing here.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jori.cli.terminal import print_table, table
from jori.schemas.tables import VERDICT
from jori.tasks.engine.rules import Rule

# Columns that have a place of their own.
_LAID_OUT = {*VERDICT.names, "unit", "images", "image_info", "texts", "markdown", "messages", "excerpt"}


def print_record(signals: dict[str, Any], row: dict[str, Any], rules: Sequence[Rule]) -> None:
    # In a flow of several units, such as documents and chunks, a row's number is a page and most rules judge others.
    mixed = "unit" in signals
    place = "" if mixed else f", row {signals['source_row']}"
    print(f"{signals['id']}\nfrom {signals['source_file']}{place}\n{_verdict(signals)}")
    if signals["stage"] in ("read", "pii"):
        return
    if judging := [rule for rule in rules if not mixed or signals.get(rule.signal) is not None]:
        print()
        _print_rules(signals, judging)
    is_document = signals.get("unit") == "documents"
    hidden = _LAID_OUT | {rule.signal for rule in rules} | ({"document", "pages", "parts"} if is_document else set())
    columns = {name: value for name, value in (signals | row).items() if name not in hidden}
    for lines in (_fields(columns), _parts(row) if is_document else _images(signals, row), *_content(row)):
        if text := "\n".join(lines):
            print(f"\n{text}")


def _verdict(signals: dict[str, Any]) -> str:
    if not signals["stage"]:
        return "kept"
    why = signals["detail"]
    if signals["duplicate_of"]:
        why = f"{signals['value']:.2f} similar to {signals['duplicate_of']}, which stays"
    elif not why and None not in (signals["value"], signals["threshold"]):
        why = f"{signals['value']:g} against the threshold {signals['threshold']:g}"
    return f"rejected at {signals['stage']} as {signals['reason']}" + (f": {why}" if why else "")


def _print_rules(signals: dict[str, Any], rules: Sequence[Rule]) -> None:
    measured = table("setting", " threshold", " value", "")
    for rule in rules:
        value = signals[rule.signal]
        threshold = "off" if rule.threshold is None else f"{rule.threshold:g}"
        shown = "not measured" if value is None else f"{value:.6g}"
        measured.add_row(
            rule.setting, threshold, shown, "breaks it" if value is not None and rule.breaks(value) else ""
        )
    print_table(measured)


def _fields(columns: Mapping[str, Any]) -> Iterator[str]:
    """A list of structs, such as `attempts`, gives a paragraph each. Columns that only repeat one are left out."""
    lists = {
        name: structs
        for name, structs in columns.items()
        if isinstance(structs, list) and structs and isinstance(structs[0], dict)
    }
    for name, value in columns.items():
        repeated = any((name, value) in structs[-1].items() for structs in lists.values())
        if value not in (None, []) and name not in lists and not repeated:
            yield f"{name}: {_shown(value)}"
    for name, structs in lists.items():
        for number, struct in enumerate(structs, 1):
            yield f"\n{name}, {number} of {len(structs)}"
            yield from (f"  {field}: {_shown(value)}" for field, value in struct.items() if value is not None)


def _shown(value: Any) -> str:
    return (
        value.replace("\n", "\n    ") if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )


def _parts(row: dict[str, Any]) -> Iterator[str]:
    for part in row["parts"]:
        state = f"rejected at {part['stage']} as {part['reason']}" if part["stage"] else part.get("method", "kept")
        yield f"{part['id']}: {state}"


def _images(signals: dict[str, Any], row: dict[str, Any]) -> Iterator[str]:
    if "images" not in signals:
        yield from (f"image {location}" for location in row.get("images") or ())
    for image in signals.get("images") or ():
        size = f" ({image['width']} x {image['height']})" if image["width"] else ""
        state = f"dropped as {image['problem']}" if image["problem"] else "usable"
        name = image["reference"] or image["location"] or "without a file"
        yield f"image {name}{size}: {state}"


def _content(row: dict[str, Any]) -> list[list[str]]:
    """Its paragraphs."""
    if "texts" in row:
        return [
            [f"[image: {image}]" if image else text] for text, image in zip(row["texts"], row["images"], strict=True)
        ]
    if "markdown" in row:
        return [[row["markdown"]]]
    if "messages" in row and "question" not in row:  # which the fields have given
        return [[f"{message['role']}:", message["content"]] for message in row["messages"]]
    return [[row.get("excerpt") or ""]]
