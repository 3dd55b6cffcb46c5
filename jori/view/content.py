"""Lays out a record's text and images. It goes by the record's columns and not by its flow."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import split_at_marks
from jori.tasks.data.documents import BETWEEN_BLOCKS
from jori.tasks.engine.reread import Span
from jori.view.tables import Row
from jori.view.visit import Visit

MAX_CHARS = 300_000
_TURN_COLUMNS = {"messages": "", "chosen": "chosen", "rejected": "rejected", "original_messages": "before the rewrite"}
_LABEL = re.compile(r"\[[^\n]{1,14}\]")
_PLAIN_TEXTS = ("markdown", "instruction", "caption", "excerpt")
_PLACES = {"target": "label", "first_point": "first verifier", "second_point": "second verifier"}
TEXT_COLUMNS = ("texts", "messages", "question", *_PLAIN_TEXTS)
PLACE_COLUMNS = (*_PLACES, "object", "objects")


class Shape(NamedTuple):
    """A point or a box, from 0 to 1."""

    kind: str
    name: str
    place: Sequence[float]


@dataclass
class Picture:
    address: str | None = None  # None where no file was found or opened
    name: str = ""
    width: int | None = None
    height: int | None = None
    problem: str | None = None
    shapes: list[Shape] = field(default_factory=list)


@dataclass
class Text:
    text: str
    spans: list[Span] = field(default_factory=list)

    @property
    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Each with whether it is marked. Marks that only a space divides are joined."""
        text, joined = self.text[:MAX_CHARS], list[Span]()
        for start, end in sorted(self.spans):
            if joined and text[joined[-1][1] : start] in ("", " "):
                joined[-1] = joined[-1][0], max(end, joined[-1][1])
            else:
                joined.append((start, end))
        bounds = [0, *itertools.chain.from_iterable(joined), len(text)]
        return zip((text[start:end] for start, end in itertools.pairwise(bounds)), itertools.cycle((False, True)))

    @property
    def chars_cut(self) -> int:
        return max(len(self.text) - MAX_CHARS, 0)


class Section(NamedTuple):
    """A document, or one turn of a conversation."""

    title: str
    role: str
    blocks: list[Text | Picture]

    @property
    def texts(self) -> list[Text]:
        return [block for block in self.blocks if isinstance(block, Text)]


class Content(NamedTuple):
    sections: list[Section]
    other_pictures: list[Picture]  # which have no place in the text
    columns: set[str]  # those that it shows


def pictures_of(visit: Visit, signals: Row, row: Row) -> tuple[list[Picture], list[Picture]]:
    """Those that the row's text has places for, in order, and those that were dropped from it."""
    judged = {}
    for number, image in enumerate(signals.get("images") or ()):
        name = visit.version.shown(image["reference"] or "")
        is_decodable = image["location"] and (image["width"] or not image["problem"])
        address = visit.image_address(image["location"]) if is_decodable else None
        judged[number] = image["location"], Picture(address, name, image["width"], image["height"], image["problem"])
    listed, dropped = [picture for _, picture in judged.values()], []
    if locations := [location for location in row.get("images") or () if isinstance(location, str)]:
        known = dict(judged.values())
        dropped = [picture for location, picture in judged.values() if picture.problem and location not in locations]
        listed = [known.get(location) or Picture(visit.image_address(location)) for location in locations]
    if listed:
        listed[0].shapes = list(_shapes(signals | row))
    return listed, dropped


def _shapes(row: Row) -> Iterator[Shape]:
    for column, name in _PLACES.items():
        if _is_place(row.get(column)):
            yield Shape(column, name, row[column])
    for found in row["objects"] if isinstance(row.get("objects"), list) else [row.get("object")]:
        if isinstance(found, dict) and _is_place(found.get("box")):
            yield Shape("object", found.get("tag") or "", found["box"])


def _is_place(value: Any) -> bool:
    return isinstance(value, list) and len(value) in (2, 4) and all(isinstance(side, float) for side in value)


def content_of(visit: Visit, signals: Row, row: Row, unopened: Sequence[str | bytes | None] = ()) -> Content:
    listed, dropped = pictures_of(visit, signals, row)
    listed += [Picture(visit.image_address(image) if image else None) for image in unopened]
    pictures, columns, sections = iter(listed), signals | row, []

    def picture(info: Row | None = None) -> Picture:
        found = next(pictures, None) or Picture()
        found.name = (info or {}).get("alt") or found.name
        return found

    if any(texts := columns.get("texts") or ()) or None in texts:
        infos = itertools.chain(columns.get("image_info") or (), itertools.repeat(None))
        blocks = [picture(info) if text is None else Text(text) for text, info in zip(texts, infos, strict=False)]
        sections, shown = [Section("", "", blocks)], {"texts"}
    elif columns.get("messages") and not columns.get("markdown"):
        shown = {name for name in _TURN_COLUMNS if _are_turns(columns.get(name))}
        for name, note in _TURN_COLUMNS.items():
            for turn in columns[name] if name in shown else ():
                has_marks = turn["role"] != "assistant" and name == "messages"
                parts = split_at_marks(turn["content"]) if has_marks else [turn["content"]]
                blocks = [picture() if part is None else Text(part.strip("\n")) for part in parts if part != "\n"]
                blocks = list(_with_labels_as_captions(blocks))
                blocks += [Text(str(call["function"])) for call in turn.get("tool_calls") or ()]
                sections.append(Section(", ".join(filter(None, (turn["role"], note))), turn["role"], blocks))
    else:
        shown = set([name for name in _PLAIN_TEXTS if isinstance(columns.get(name), str)][:1])
        sections = [Section(name, "", [Text(columns[name])]) for name in shown]
        shown.add("messages")
    return Content(sections, [*pictures, *dropped], shown | {"texts", "images", "image_info"})


def _with_labels_as_captions(blocks: list[Text | Picture]) -> Iterator[Text | Picture]:
    """So that the pages of a document, each after its number, can stand in a row."""
    for block, following in itertools.zip_longest(blocks, blocks[1:]):
        if isinstance(block, Text) and isinstance(following, Picture) and _LABEL.fullmatch(block.text):
            following.name = f"{block.text} {following.name}"
        else:
            yield block


def _are_turns(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def mark(sections: Sequence[Section], find: Callable[[str], list[Span]]) -> int:
    """`find` gets a document's whole text, or one answer. Returns the number of marks."""
    count = 0
    for section in sections:
        if section.role in ("", "assistant"):
            spans, start = find(BETWEEN_BLOCKS.join(text.text for text in section.texts)[:MAX_CHARS]), 0
            for text in section.texts:
                end = start + len(text.text)
                text.spans = [(first - start, last - start) for first, last in spans if start <= first < end]
                start = end + len(BETWEEN_BLOCKS)
            count += len(spans)
    return count


def mark_differences(sections: Sequence[Section], others: Sequence[Section]) -> None:
    """Marks the words that come after another word than they ever do in the other record."""

    def pairs(text: Text) -> Iterator[tuple[Span, tuple[str, str]]]:
        words = list(re.finditer(r"\S+", text.text[:MAX_CHARS]))
        return ((word.span(), (before[0], word[0])) for before, word in itertools.pairwise([*words[:1], *words]))

    known = {pair for section in others for text in section.texts for _, pair in pairs(text)}
    for role, text in [(section.role, text) for section in sections for text in section.texts]:
        spans = [span for span, pair in pairs(text) if pair not in known]
        # In a turn that is another one altogether, marks would only be in the way.
        text.spans = [] if role and 2 * sum(end - start for start, end in spans) > len(text.text) else spans


def plain_text(row: Row) -> str:
    """What a list shows of a row."""
    if row.get("texts"):
        return " ".join(filter(None, row["texts"]))
    if isinstance(row.get("question"), str):
        return " → ".join(filter(None, (row["question"], row.get("answer"))))
    if text := next((row[name] for name in _PLAIN_TEXTS if isinstance(row.get(name), str)), None):
        return text
    return " → ".join(turn["content"].replace(IMAGE_MARK, "").strip() for turn in row.get("messages") or ())
