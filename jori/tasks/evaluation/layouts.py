"""Tells the benchmarks apart by their fields."""

from collections.abc import Callable
from typing import NamedTuple

from jori.tasks.evaluation import question_layouts, screen_layouts
from jori.tasks.evaluation.choice_rows import has_inline_options
from jori.tasks.evaluation.items import Fields, Item


class Layout(NamedTuple):
    read: Callable[[Fields, str], Item]  # takes a row and the name of its file
    signs: tuple[str, ...] = ()  # a row of it has all the fields of one of these


# The first that fits counts.
LAYOUTS = {
    "pdf": Layout(question_layouts.pdf),
    "twins": Layout(question_layouts.twins),
    "mmlongbench-doc": Layout(question_layouts.mmlongbench_doc, ("doc_id answer_format",)),
    "slidevqa": Layout(question_layouts.slidevqa, ("deck_name",)),
    "muirbench": Layout(question_layouts.muirbench, ("counterpart_idx", "image_relation image_list")),
    "mmmu": Layout(question_layouts.mmmu, ("image_1 options", "image_1 question_type", "id image options subject")),
    "choice": Layout(question_layouts.choice, ("question options", "question choices", "question A B")),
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
}
FILE_LAYOUTS = [name for name, layout in LAYOUTS.items() if layout.signs]


def recognise(fields: Fields) -> str | None:
    return next(
        (name for name, layout in LAYOUTS.items() if any(fields.keys() >= set(sign.split()) for sign in layout.signs)),
        "choice" if has_inline_options(fields) else None,
    )
