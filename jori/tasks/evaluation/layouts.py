"""Tells the benchmarks apart by their fields, and by their files' names where the fields are the same."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jori.tasks.evaluation import answer_layouts, option_layouts, question_layouts, screen_layouts
from jori.tasks.evaluation.choice_rows import has_inline_options
from jori.tasks.evaluation.items import Fields, Item


class Layout(NamedTuple):
    read: Callable[[Fields, str], Item]  # takes a row and the name of its file
    signs: tuple[str, ...] = ()  # a row of it has all the fields of one of these
    named: str = ""  # a pattern for its file or folder, in copies that have only a question, an answer and an image


# The first that fits counts.
LAYOUTS = {
    "pdf": Layout(question_layouts.pdf),
    "twins": Layout(question_layouts.twins),
    "mmlongbench-doc": Layout(question_layouts.mmlongbench_doc, ("doc_id answer_format",)),
    "slidevqa": Layout(question_layouts.slidevqa, ("deck_name",), "slide.?vqa"),
    "muirbench": Layout(question_layouts.muirbench, ("counterpart_idx", "image_relation image_list")),
    "mmmu": Layout(question_layouts.mmmu, ("image_1 options", "image_1 question_type", "id image options subject")),
    "k-viscuit": Layout(option_layouts.lettered, ("id_ question options",)),
    "ai2d": Layout(option_layouts.lettered),
    "k-choice": Layout(option_layouts.lettered, ("question choice_a choice_b",)),
    "vlmevalkit": Layout(option_layouts.vlmevalkit),
    "choice": Layout(question_layouts.choice, ("question options", "question choices", "question A B")),
    "mmstar": Layout(option_layouts.mmstar, ("question category l2_category",)),
    "vstar": Layout(option_layouts.vstar),
    "osworld-g": Layout(screen_layouts.osworld_g, ("box_type",)),
    "mmbench-gui": Layout(screen_layouts.mmbench_gui, ("grounding_type bbox",)),
    "ui-vision": Layout(screen_layouts.ui_vision, ("prompt_to_evaluate",)),
    "ui-vision-layout": Layout(screen_layouts.ui_vision_layout, ("name explanation bbox",)),
    "screenspot-pro": Layout(
        screen_layouts.screenspot_pro, ("img_filename ui_type", "img_filename img_size", "bbox ui_type")
    ),
    "screenspot-v2": Layout(
        screen_layouts.screenspot_v2, ("img_filename bbox", "bbox data_type", "file_name bbox instruction")
    ),
    "chartqa": Layout(answer_layouts.chartqa, ("imgname query", "query human_or_machine"), "chart.?qa(?!.?pro)"),
    "mp-docvqa": Layout(answer_layouts.docvqa, ("questionId page_ids",), "(mp|multi).?docvqa"),
    "infovqa": Layout(
        answer_layouts.docvqa, ("questionId image_local_name", "questionId image_url"), "info(graphics?)?.?vqa"
    ),
    "docvqa": Layout(answer_layouts.docvqa, ("questionId docId",), "doc.?vqa"),
    "textvqa": Layout(answer_layouts.textvqa, ("question image_classes",), "text.?vqa"),
    "ocrbench": Layout(
        answer_layouts.ocrbench,
        ("dataset_name image_path question answers type", "dataset question question_type answer image"),
        "ocr.?bench(?!.?v2)",
    ),
    "mm-niah": Layout(answer_layouts.mm_niah, ("images_list context question",), "mm.?niah"),
    "yes-no": Layout(answer_layouts.yes_no, named=r"(?<![a-z])(pope|mme(?![-_]?[a-z]{3})|hallusionbench)(?![a-z])"),
    "mm-vet": Layout(answer_layouts.mm_vet, ("question capability",), "mm.?vet"),
    "llava-bench": Layout(answer_layouts.llava_bench, ("gpt_answer caption", "gpt4_ans caption")),
    "charxiv": Layout(answer_layouts.charxiv, ("grading_query", "figure_id inst_category", "figure_id qids")),
    "mia-bench": Layout(answer_layouts.mia_bench, ("components component_weight",)),
    "koffvqa": Layout(answer_layouts.koffvqa, named="koffvqa"),
    "short": Layout(answer_layouts.short),
    "open": Layout(answer_layouts.open_answer),
}
FILE_LAYOUTS = [name for name in LAYOUTS if name not in ("pdf", "twins")]
_SIGNS = [(name, set(sign.split())) for name, layout in LAYOUTS.items() for sign in layout.signs]
_TSV = re.compile(r"\.tsv(\.\w+)?$", re.IGNORECASE)


def recognise(fields: Fields, path: str) -> str | None:
    signed = next((name for name, sign in _SIGNS if fields.keys() >= sign), None)
    if signed == "choice" and fields.keys() >= {"index", "A"} and _TSV.search(path):
        return "vlmevalkit"
    if signed == "choice" and str(fields.get("answer")).isdigit() and "ai2d" in " ".join(_nearest_names(path)):
        return "ai2d"
    if signed:
        return signed
    has_image = bool(fields.keys() & {"image", "images", "image_path"})
    if has_image and fields.keys() >= {"text", "label", "question_id"}:
        return {"yes": "yes-no", "no": "yes-no"}.get(str(fields["label"]), "vstar" if "category" in fields else None)
    if has_image and fields.keys() >= {"instruction", "question", "bbox"} and "answer" not in fields:
        return "screenspot-pro"  # by a mapping of columns
    # A test split has no answers.
    is_plain = has_image and "question" in fields and bool(fields.keys() & {"answer", "answers", "index"})
    if is_plain and (named := _named(path) or (fields.get("type") in ("human_test", "augmented_test") and "chartqa")):
        return named
    return "choice" if has_inline_options(fields) else "short" if is_plain else None


def _nearest_names(path: str) -> list[str]:
    """The file's own and its folder's. The Hub keeps files in a folder `data` below the one that names them."""
    return [name for name in path.lower().split("/")[::-1] if name not in ("data", "test", "val")][:2]


def _named(path: str) -> str | None:
    patterns = [(name, layout.named) for name, layout in LAYOUTS.items() if layout.named]
    return next((name for part in _nearest_names(path) for name, named in patterns if re.search(named, part)), None)
