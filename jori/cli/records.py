"""`jori show OUTPUT ID`: one record, its signals, and why it was kept or rejected."""

import re
from collections.abc import Sequence
from typing import Any

from jori.cli.terminal import out, table
from jori.tasks.rules import Rule

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _plain(text: object) -> str:
    """A document must not be able to send escape codes to the terminal."""
    return _CONTROLS.sub("\ufffd", str(text))


def _verdict(signals: dict[str, Any]) -> str:
    if not signals["stage"]:
        return "kept"
    why = signals["detail"] or f"{signals['value']:g} against the threshold {signals['threshold']:g}"
    if signals["duplicate_of"]:
        why = f"{signals['value']:.2f} similar to {signals['duplicate_of']}, which stays"
    return f"rejected at {signals['stage']} as {signals['reason']}: {why}"


def print_record(signals: dict[str, Any], row: dict[str, Any], rules: Sequence[Rule]) -> None:
    print(_plain(f"{signals['id']}\nfrom {signals['source_file']}, row {signals['source_row']}\n{_verdict(signals)}\n"))
    if signals["stage"] == "read":
        return
    measured = table("setting", " threshold", " value", "")
    for rule in rules:
        value = signals[rule.signal]
        threshold = "off" if rule.threshold is None else f"{rule.threshold:g}"
        shown = "not measured" if value is None else f"{value:.6g}"
        measured.add_row(
            rule.setting, threshold, shown, "breaks it" if value is not None and rule.breaks(value) else ""
        )
    out.print(measured)
    print()
    for image in signals["images"] or ():
        size = f" ({image['width']} x {image['height']})" if image["width"] else ""
        state = f"dropped as {image['problem']}" if image["problem"] else "usable"
        print(_plain(f"image {image['reference'] or 'embedded'}{size}: {state}"))
    places = zip(row["texts"], row["images"], strict=True) if "texts" in row else [(row["excerpt"], None)]
    for text, image in places:
        print(_plain(f"\n[image: {image}]" if image else f"\n{text}"))
