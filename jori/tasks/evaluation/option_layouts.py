"""Benchmarks of questions with options that are asked in their official words, and circular evaluation."""

import re
import string
from collections.abc import Sequence

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import without_marks
from jori.tasks.data.documents import normalised
from jori.tasks.data.fields import as_id, is_blank
from jori.tasks.data.questions.question import Choices
from jori.tasks.data.readers.records import BadRow
from jori.tasks.evaluation import choice_rows
from jori.tasks.evaluation.answer_layouts import after_images, images_of, usual_groups
from jori.tasks.evaluation.choice_rows import GAP
from jori.tasks.evaluation.items import Fields, Item, as_list, text_field

_NUMBERED_MARK = re.compile(r"<image (\d{1,3})>")
_PASS_OFFSET = 1_000_000  # what MMBench adds to a question's index for each rotation of its options


def _options(fields: Fields) -> list[str]:
    return [normalised(str(option)) for option in choice_rows.listed_options(fields)]


def _lines(options: Sequence[str]) -> list[str]:
    return [f"{letter}. {text}" for letter, text in zip(string.ascii_uppercase, options, strict=False) if text != GAP]


def _item(fields: Fields, question: str, text: str, options: Sequence[str], prompt: str) -> Item:
    images = images_of(fields)
    if not 0 < len(options) <= len(string.ascii_uppercase):
        raise BadRow("bad_options", f"It has {len(options):,} options, and a question needs 1 to 26.")
    choices, key = Choices(options, 0, ()), str(fields.get("answer"))
    # pandas has emptied options such as "None" in some published tables. As in VLMEvalKit, no reply is then right.
    is_lost = len(key) == 1 and key in fields and fields[key] is None
    right = [-1] if is_lost else choice_rows.right_options(fields, choices)
    return Item(
        "choice",
        question,
        after_images(text, len(images)),
        images,
        answers=[key] * is_lost,
        choices=choices._replace(right=right[0]),
        right_options=right if len(right) > 1 else (),
        prompt=prompt,
        groups=usual_groups(fields),
    )


def vlmevalkit(fields: Fields, file: str) -> Item:
    """A row of VLMEvalKit's TSV with a column per option."""
    question, options = text_field(fields, "question"), _options(fields)
    hint = [] if is_blank(fields.get("hint")) else [f"Hint: {text_field(fields, 'hint')}"]
    text = "\n".join([*hint, f"Question: {question}", *["Options:"] * bool(options), *_lines(options)])
    if options:
        item = _item(fields, question, text, options, "select")
    elif choice_rows.has_inline_options(fields):
        item = _item(fields, question, text, _inline_options(question), "")
    else:  # as MMMU's open questions
        answers, images = list(map(str, as_list(text_field(fields, "answer")))), images_of(fields)
        item = Item("open", question, after_images(text, len(images)), images, answers, groups=usual_groups(fields))
    return _with_numbered_images(item, text) if "mmmu" in file.lower() else item


def _with_numbered_images(item: Item, text: str) -> Item:
    """MMMU shows an image wherever the text names it."""
    numbers = list(map(int, _NUMBERED_MARK.findall(text)))
    if not all(0 < number <= len(item.references) for number in numbers):
        raise BadRow("image_count_mismatch", "Its text names an image that it does not have.")
    text = _NUMBERED_MARK.sub(IMAGE_MARK, without_marks(text))
    return item._replace(text=text, references=[item.references[n - 1] for n in numbers]) if numbers else item


def _inline_options(question: str) -> Sequence[str]:
    """MMStar writes "Options: A: cat, B: dog", where an option may hold commas, letters and colons of its own."""
    rest, options = question.rpartition("Options: A:")[2], []
    if rest == question:
        choices = choice_rows.loose_options(question).choices
        return choices.options if choices else []
    for letter in string.ascii_uppercase[1:]:
        option, found, rest = rest.partition(f", {letter}:")
        options.append(option.strip() or GAP)
        if not found:
            break
    return options


def mmstar(fields: Fields, file: str) -> Item:
    """Also K-MMStar. The options are written in the question."""
    question = text_field(fields, "question")
    return _item(fields, question.partition("\nOptions:")[0], question, _inline_options(question), "letter")


def lettered(fields: Fields, file: str) -> Item:
    """K-Viscuit and AI2D, whose keys count from 0, and K-SEED and K-DTCBench, which have `choice_a` and so on."""
    columns = {letter: fields.get(f"choice_{letter.lower()}") for letter in "ABCDEF"} if "choice_a" in fields else {}
    question, options = text_field(fields, "question"), _options(fields | columns)
    if columns:
        listed = ", ".join(line.replace(". ", ": ", 1) for line in _lines(options))
        return _item(fields, question, f"{question}\nOptions: {listed}", options, "letter")
    return _item(with_lettered_key(fields, 0), question, "\n".join([question, *_lines(options)]), options, "letter")


def vstar(fields: Fields, file: str) -> Item:
    """Its `text` has the options and the instruction."""
    text = text_field(fields, "text")
    turn = choice_rows.loose_options(text)
    options = [option.partition("\n")[0] for option in (turn.choices.options if turn.choices else ())]
    prompt = "" if "Answer with" in text else "letter"
    return _item(fields | {"answer": fields.get("label")}, turn.stem.strip(), text, options, prompt)


def with_lettered_key(fields: Fields, first_number: int) -> Fields:
    """For a benchmark whose answer is the number of an option."""
    key = as_id(fields.get("answer")) or ""
    if not re.fullmatch(r"\d{1,2}", key := key.strip().removesuffix(".0"), re.ASCII):
        return fields
    if not 0 <= int(key) - first_number < len(string.ascii_uppercase):
        raise BadRow("bad_answer", f"Its answer is {key}, and the options count from {first_number}.")
    return fields | {"answer": string.ascii_uppercase[int(key) - first_number]}


def with_circular_passes(items: list[Item]) -> list[Item]:
    """A circular benchmark repeats each question with its options rotated. Its rows say so in `g_index`, or have the
    first pass's index plus a multiple of a million. Every item of such a benchmark gets its `first_pass`."""
    questions = {item.id: item.question for item in items if item.choices}

    def first_pass(item: Item) -> str:
        if item.first_pass and item.first_pass in questions:
            return item.first_pass
        first = str(int(item.id) % _PASS_OFFSET) if re.fullmatch(r"\d{7,9}", item.id, re.ASCII) else item.id
        return first if item.choices and questions.get(first) == item.question else item.id

    firsts = list(map(first_pass, items))
    is_circular = any(first != item.id for first, item in zip(firsts, items, strict=True))
    return [item._replace(first_pass=first if is_circular else None) for first, item in zip(firsts, items, strict=True)]
