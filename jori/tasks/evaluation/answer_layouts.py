"""The rows of benchmarks that are answered in a few words, or freely for a judge to rate."""

import json
import string
from collections.abc import Sequence
from typing import Any

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import without_marks
from jori.tasks.data.conversations.reader import listed_images
from jori.tasks.data.documents import normalised, read_picture
from jori.tasks.data.fields import first_of, is_blank, parsed
from jori.tasks.data.readers.records import BadRow
from jori.tasks.evaluation import choice_rows
from jori.tasks.evaluation.items import Fields, Item, as_list, groups_of, text_field

_FORMULAS = "Handwritten Mathematical Expression Recognition"
_CHARXIV_TYPES = {"1": "text-in-chart", "2": "text-in-general", "3": "number-in-chart", "4": "number-in-general"}
_MOST_COUNTS = 10_000


def images_of(fields: Fields, *file_names: Any) -> list[str | bytes]:
    """Those in the usual fields, or else the files that the benchmark names in its own way."""
    listed = list(listed_images(fields).values()) or [name for name in file_names if name]
    return [read_picture(image).source for image in listed]


def after_images(text: str, count: int) -> str:
    """The text with a mark per image: where it has them already, or else before it."""
    return text if text.count(IMAGE_MARK) == count else IMAGE_MARK * count + without_marks(text)


def usual_groups(fields: Fields) -> list[str]:
    finer = first_of(fields, "l2_category", "l2-category")
    task = first_of(fields, "task", "sub_task")
    named = {name: fields.get(name) for name in ("split", "category", "subject")}
    return groups_of(**named, l2_category=finer, task=task)


def _first_text(fields: Fields, *names: str) -> str:
    return text_field(fields, next((name for name in names if not is_blank(fields.get(name))), names[0]))


def _answers(fields: Fields, may_be_list_text: bool = True) -> list[str]:
    """One or several. ChartQA's "[42.47, 54.91]" is one answer, and a table's "['a', 'b']" is two."""
    value = first_of(fields, "answers", "answer", "label")
    if isinstance(value, str) and may_be_list_text and all(isinstance(text, str) for text in as_list(value)):
        value = as_list(value)
    values = [one.get("answer") if isinstance(one, dict) else one for one in value] if type(value) is list else [value]
    if any(isinstance(answer, dict | list | bytes) for answer in values):
        raise BadRow("bad_answer", "Its answer is not text, nor a list of texts.")
    if all(map(is_blank, values)):
        raise BadRow("no_answer", "It has no answer. A test split without answers can only be excluded from training.")
    return [normalised(str(answer)) for answer in values if answer is not None]


def _item(
    kind: str, question: str, images: Sequence[str | bytes], answers: list[str], prompt: str, groups: list[str]
) -> Item:
    if not images and kind not in ("phrase", "open_answer"):
        raise BadRow("no_images", "It names no image.")
    return Item(kind, question, after_images(question, len(images)), images, answers, prompt=prompt, groups=groups)


def _with_context(fields: Fields, item: Item) -> Item:
    text = after_images(choice_rows.with_context(fields, item.question), len(item.references))
    return item._replace(text=text, system=choice_rows.system_of(fields))


def short(fields: Fields, file: str) -> Item:
    question = text_field(fields, "question")
    return _with_context(
        fields, _item("phrase", question, images_of(fields), _answers(fields), "phrase", usual_groups(fields))
    )


def open_answer(fields: Fields, file: str) -> Item:
    return short(fields, file)._replace(kind="open_answer", prompt="")


def chartqa(fields: Fields, file: str) -> Item:
    question, images = _first_text(fields, "question", "query"), images_of(fields, fields.get("imgname"))
    split = first_of(fields, "split", "type") or {0: "human", 1: "machine"}.get(fields.get("human_or_machine", -1))
    return _item("chartqa", question, images, _answers(fields), "phrase", groups_of(split=split))


def docvqa(fields: Fields, file: str) -> Item:
    """Also InfographicVQA, and MP-DocVQA with all the pages of its document."""
    pages = [f"{page}.jpg" for page in as_list(fields.get("page_ids") or [])]
    images = images_of(fields, fields.get("image_local_name"), *pages)
    types = as_list(first_of(fields, "question_types", "answer_type"))
    return _item("docvqa", text_field(fields, "question"), images, _answers(fields), "phrase", groups_of(type=types))


def textvqa(fields: Fields, file: str) -> Item:
    images, answers = images_of(fields, fields.get("image_id") and f"{fields['image_id']}.jpg"), _answers(fields)
    if len(answers) < 4:
        raise BadRow("bad_answer", "VQA accuracy needs the answers of at least 4 people. For fewer, set layout=short.")
    return _item("textvqa", text_field(fields, "question"), images, answers, "phrase", [])


def ocrbench(fields: Fields, file: str) -> Item:
    type = _first_text(fields, "question_type", "category", "type")
    answers = _answers(fields, may_be_list_text="answers" not in fields)
    kind = "ocr-formula" if type == _FORMULAS else "ocr-text"
    item = _item(kind, text_field(fields, "question"), images_of(fields), answers, "", groups_of(type=type))
    # Its ids count within each of the sets that it was drawn from.
    return item._replace(
        id=f"{fields['dataset_name']}/{fields['id']}" if {"dataset_name", "id"} <= fields.keys() else ""
    )


def yes_no(fields: Fields, file: str) -> Item:
    answer = _answers(fields)[0].strip().lower()
    if answer not in ("yes", "no"):
        raise BadRow("bad_answer", "Its answer is neither yes nor no.")
    groups = groups_of(category=str(fields.get("category") or "").split(","))
    return _item("yes-no", _first_text(fields, "question", "text"), images_of(fields), [answer], "", groups)


def mm_niah(fields: Fields, file: str) -> Item:
    if "multi-choice options" in fields:  # VLMEvalKit's copy, whose images include those of the options
        texts, options = as_list(fields.get("question")), as_list(fields["multi-choice options"])
        if len(texts) != 2 or len(options) != 2:
            raise BadRow("wrong_type", "`question` and `multi-choice options` are not lists of two.")
        (context, question), (in_words, in_images), images = map(str, texts), options, images_of(fields)
    else:
        meta = meta if isinstance(meta := parsed(fields.get("meta")), dict) else {}
        context, question = text_field(fields, "context"), text_field(fields, "question")
        in_words, in_images = meta.get("choices"), meta.get("choices_image_path")
        images = images_of({}, *as_list(fields.get("images_list")), *as_list(in_images))
    options = as_list(in_words) if in_words else [IMAGE_MARK] * len(as_list(in_images or []))
    lines = [f"{letter}. {option}" for letter, option in zip(string.ascii_uppercase, options, strict=False)]
    text = "\n".join([context, question, *lines])
    if text.count(IMAGE_MARK) != len(images):
        raise BadRow("image_count_mismatch", "Its image marks and images differ in number.")
    key = parsed(fields.get("answer"))
    if isinstance(key, list) and 0 < len(key) <= _MOST_COUNTS:
        kind, answer = "needle-counts", json.dumps(key)
    else:
        kind, answer = "needle-option" if options else "needle-text", text_field(fields, "answer")
    if options and answer not in map(str, range(len(options))):
        raise BadRow("bad_answer", "Its answer is not the number of an option, from 0.")
    prompt = "letter" if options else "phrase"
    return Item(kind, question, text, images, [answer], prompt=prompt, groups=groups_of(task=fields.get("category")))


def mm_vet(fields: Fields, file: str) -> Item:
    if "<IMG>" in (question := text_field(fields, "question")):
        raise BadRow("unknown_layout", "It is a row of MM-Vet v2, which jori does not read.")
    answer = text_field(fields, "answer").replace("<AND>", " <AND> ").replace("<OR>", " <OR> ")
    listed = as_list(first_of(fields, "capability", "category") or [])
    groups = groups_of(capability=[name for names in listed for name in str(names).split(",")])
    return _item("mm_vet", question, images_of(fields, fields.get("imagename")), [answer], "", groups)


def llava_bench(fields: Fields, file: str) -> Item:
    answer, groups = _first_text(fields, "gpt_answer", "gpt4_ans"), groups_of(category=fields.get("category"))
    item = _item("llava_bench", text_field(fields, "question"), images_of(fields), [answer], "", groups)
    captions = fields.get("caption")
    return item._replace(
        for_judge="\n".join(map(str, captions)) if isinstance(captions, list) else text_field(fields, "caption")
    )


def charxiv(fields: Fields, file: str) -> Item:
    """VLMEvalKit's copies hold the official prompts. The authors' file of reasoning questions gets jori's."""
    if "qids" in fields:
        raise BadRow(
            "no_text", "It only numbers its questions. VLMEvalKit's CharXiv_descriptive_val.tsv has their text."
        )
    type = _CHARXIV_TYPES.get(str(fields.get("inst_category")))
    question, answer = _first_text(fields, "question", "query"), text_field(fields, "answer")
    groups = groups_of(type=type, template=fields.get("qid"))
    item = _item("charxiv", question, images_of(fields, f"{fields.get('figure_id')}.jpg"), [answer], "", groups)
    if "grading_query" in fields:
        if "{PREDICTION}" not in (official := text_field(fields, "grading_query")):
            raise BadRow("no_text", "Its `grading_query` has no {PREDICTION}, so the judge would not see the reply.")
        return item._replace(for_judge=official)
    if type == "number-in-general":
        return item._replace(text=f"{item.text}\nGive a number with {len(answer.partition('.')[2])} decimal places.")
    return item._replace(prompt="chart_text" if type and type.endswith("chart") else "phrase")


def mia_bench(fields: Fields, file: str) -> Item:
    """Its images are URLs, of which some end alike. Each is looked for as HOST/PATH, where `wget -x` puts it."""
    components, weights = (as_list(fields.get(name)) for name in ("components", "component_weight"))
    images = [image.split("://", 1)[-1] if isinstance(image, str) else image for image in images_of(fields)]
    if not all(components) or not all(isinstance(weight, int | float) for weight in weights):
        raise BadRow("wrong_type", "`components` and `component_weight` are not lists of texts and of numbers.")
    points = [f" ({weight} points)" for weight in weights] + [""] * len(components)
    listed = "\n".join(f"Component {n + 1}{points[n]}: {component}" for n, component in enumerate(components))
    question, groups = _first_text(fields, "question", "instruction"), groups_of(type=fields.get("type"))
    return _item("mia_bench", question, images, [listed], "", groups)


def koffvqa(fields: Fields, file: str) -> Item:
    """Its `answer` holds the grading criteria."""
    criteria, groups = text_field(fields, "answer"), usual_groups(fields)
    return _item("koffvqa", text_field(fields, "question"), images_of(fields), [criteria], "", groups)
