"""The rows of benchmarks that are answered in words or by an option."""

import re
from typing import Any

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.reader import LEARNING_FIELDS, QUESTION_FIELDS, has_conversation
from jori.tasks.data.documents import Picture, read_picture
from jori.tasks.data.fields import first_filled
from jori.tasks.data.questions.options import Kind, read_menu
from jori.tasks.data.questions.question import Choices, Sample, Turn
from jori.tasks.data.questions.reader import place_images, read_sample
from jori.tasks.data.readers.records import BadRow
from jori.tasks.evaluation import choice_rows
from jori.tasks.evaluation.answer_layouts import usual_groups
from jori.tasks.evaluation.answers import NOT_ANSWERABLE, read_option
from jori.tasks.evaluation.items import Fields, Item, as_list, groups_of, text_field

_FORMATS = ("Int", "Float", "Str", "List", "None")
_NO_LABEL = "?" * 100  # an answer that is too long to be looked for among the options in a question
# The shared reader must not see what says how a row is learned, nor what is read here by a benchmark's rules.
_NOT_FOR_SCORING = dict.fromkeys((*LEARNING_FIELDS, "reasoning_content", "reasoning", "thinking"))
_READ_HERE = dict.fromkeys((*QUESTION_FIELDS, "choices", "hint", "context", "system", "system_prompt", "A", "B"))
_MMMU_ID = re.compile(r"(?:validation|test|dev)_(.+)_\d+")


def _numbered(fields: Fields, prefix: str) -> dict[int, Any]:
    found = ((re.fullmatch(rf"{prefix}_(\d{{1,3}})", name), value) for name, value in fields.items() if value)
    return dict(sorted((int(column[1]), value) for column, value in found if column))


def _is_none(turn: Turn, choices: Choices) -> bool:
    menu = read_menu(turn.stem, choices, turn.stem.count(IMAGE_MARK), False)
    return menu.options[choices.right].kind is Kind.NONE


def choice(fields: Fields, file: str) -> Item:
    if has_conversation(fields):
        return _choice_in_conversation(fields)
    options, question = choice_rows.listed_options(fields), text_field(fields, "question")
    options += [choice_rows.GAP] * (len(options) == 1)  # MMLU-Pro has such rows, which the shared reader refuses
    asked = choice_rows.prompt_before_options(fields, question)
    asked = choice_rows.with_context(fields, asked)
    stand_in = "A" if options else _NO_LABEL  # the key is read below, since it may be several options
    read = {"question": asked, "options": options, "answer": stand_in}
    sample, images = read_sample(fields | _NOT_FOR_SCORING | _READ_HERE | read)
    turn, text = sample.turns[0], sample.turns[0].question
    if not options:
        turn = choice_rows.inline_options(text)
        turn = turn if turn.choices else choice_rows.loose_options(text)
    assert turn.choices
    right = choice_rows.right_options(fields, turn.choices)
    return _choice_item(fields, sample, turn, images)._replace(
        question=question if options and asked != question else turn.stem,
        text=re.sub(f"\n[A-Z]\\. {choice_rows.GAP}", "", text),
        choices=turn.choices._replace(right=right[0]),
        right_options=right if len(right) > 1 else (),
    )


def _choice_in_conversation(fields: Fields) -> Item:
    sample, images = read_sample(fields | _NOT_FOR_SCORING)
    if sample.turns[0].choices is None:
        raise BadRow("bad_options", "It has no options with one right answer.")
    item = _choice_item(fields, sample, sample.turns[0], images)
    text = choice_rows.with_context(fields, item.text)
    if text.count(IMAGE_MARK) != item.text.count(IMAGE_MARK):
        raise BadRow("image_count_mismatch", "A field beside its conversation has an image mark.")
    return item._replace(text=text)


def _choice_item(fields: Fields, sample: Sample, turn: Turn, images: list[Picture]) -> Item:
    groups = usual_groups(fields)
    return Item(
        "choice",
        turn.stem,
        turn.question,
        [image.source for image in images],
        choices=turn.choices,
        system=sample.system or choice_rows.system_of(fields),
        counterpart=sample.counterpart,
        answerable=sample.answerable,
        groups=groups,
    )


def muirbench(fields: Fields, file: str) -> Item:
    item = choice(fields, file)
    if item.answerable is None and item.choices:
        return item._replace(answerable=not _is_none(Turn(item.question, ""), item.choices))
    return item


def mmmu(fields: Fields, file: str) -> Item:
    """As in the official code, an image that the text does not name is not shown."""
    asked = choice_rows.with_context(fields, str(fields.get("question")))
    named = set(map(int, re.findall(r"<image (\d{1,3})>", f"{asked} {fields.get('options')}")))
    images = {number: image for number, image in _numbered(fields, "image").items() if number in named or not named}
    in_id = _MMMU_ID.fullmatch(str(fields.get("id")))
    subject = fields.get("subject") or (in_id and in_id[1])
    if fields.get("question_type") == "open":
        asked = choice_rows.with_context(fields, text_field(fields, "question"))
        (question,), _, shown = place_images([asked], [], images, False)
        answer = fields["answer"] if isinstance(fields.get("answer"), list) else text_field(fields, "answer")
        answers = list(map(str, as_list(answer))) or [text_field(fields, "answer")]
        references = [read_picture(image).source for image in shown]
        return Item("open", question, question, references, answers, groups=groups_of(subject=subject))
    unnamed = {f"image_{number}": None for number in _numbered(fields, "image").keys() - images.keys()}
    # MMMU-Pro's vision setting has the question in the picture.
    return choice(fields | unnamed | {"question": fields.get("question") or IMAGE_MARK, "subject": subject}, file)


def twins(fields: Fields, file: str) -> Item:
    """A row of the multi-image flow, asked as it is trained. Of several turns, the one that its twin asks."""
    said = [message["content"] for message in fields["messages"] if message["role"] != "system"]
    place = 2 * (fields["turn"] - 1) if fields["turn"] and 2 * fields["turn"] <= len(said) else 0
    text = f"{IMAGE_MARK}\n" * "".join(said[:place]).count(IMAGE_MARK) + said[place]
    answer, turn, answerable = (
        said[place + 1].rpartition("</think>")[2].strip(),
        choice_rows.inline_options(text),
        fields["answerable"],
    )
    choices = None
    if turn.choices:
        right = read_option(answer, turn.choices)
        choices = turn.choices._replace(right=-1 if right is None else right)  # -1: only a refusal is right
        if answerable is None:
            answerable = right is not None and not _is_none(turn, choices)
        elif answerable and right is None:
            choices = None
    return Item(
        "twin",
        turn.stem,
        text,
        fields["images"][: text.count(IMAGE_MARK)],
        [answer],
        choices,
        system=next((one["content"] for one in fields["messages"] if one["role"] == "system"), None),
        answerable=answerable is not False,
        counterpart=fields["counterpart"],
        groups=groups_of(method=fields["method"], language=fields["language"]),
    )


def pdf(fields: Fields, file: str) -> Item:
    return Item(
        "short",
        fields["question"],
        fields["messages"][0]["content"],
        fields["images"],
        [fields["answer"]],
        document=fields["document"],
        groups=groups_of(type=fields["type"], kind=fields["kind"]),
    )


def mmlongbench_doc(fields: Fields, file: str) -> Item:
    answer = str(fields["answer"]) if isinstance(fields.get("answer"), list) else text_field(fields, "answer")
    if (format := str(fields.get("answer_format"))) not in _FORMATS:
        raise BadRow("bad_answer", f"`answer_format` is none of {', '.join(_FORMATS)}.")
    pages, document = as_list(fields.get("evidence_pages")), text_field(fields, "doc_id")
    evidence = ["single-page"] if len(pages) == 1 else ["cross-page"] * (answer != NOT_ANSWERABLE)
    groups = groups_of(
        evidence=evidence + ["unanswerable"] * (answer == NOT_ANSWERABLE),
        source=as_list(fields.get("evidence_sources")),
        type=fields.get("doc_type"),
    )
    question = text_field(fields, "question")
    item = Item("document", question, "", [document], [answer], answer_format=format, document=document, groups=groups)
    return item._replace(with_context=choice_rows.with_context(fields, question))


def slidevqa(fields: Fields, file: str) -> Item:
    deck = text_field(fields, "deck_name") if "deck_name" in fields else None  # VLMEvalKit's copy names none
    downloaded = [f"{deck}/{str(url).partition('?')[0].rpartition('/')[2]}" for url in fields.get("image_urls") or ()]
    slides = list(_numbered(fields, "page").values()) or as_list(
        first_filled(fields, "images", "image", "image_path") or downloaded
    )
    if not slides:
        raise BadRow("no_images", "It has no slides in `page_1` and so on, `images` or `image_urls`.")
    references = [read_picture(slide).source for slide in slides]
    pages = fields.get("evidence_pages")
    groups = groups_of(evidence=pages and ("single-page" if len(as_list(pages)) == 1 else "cross-page"))
    question, answer = text_field(fields, "question"), text_field(fields, "answer")
    item = Item("slides", question, "", references, [answer], document=deck, groups=groups)
    return item._replace(with_context=choice_rows.with_context(fields, question))
