"""One question of a benchmark, whatever layout it was read from."""

import ast
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from jori.infra.storage import File
from jori.tasks.data.documents import normalised
from jori.tasks.data.questions.question import Choices
from jori.tasks.data.readers.records import BadRow

Fields = dict[str, Any]
Terms = dict[str, tuple[float, float]]  # by metric, the sum and the weight


class Target(NamedTuple):
    """As its row writes it, until the file's convention is settled. From then on a box is two corners."""

    shape: str  # box, polygon or refusal
    numbers: Sequence[float]
    size: Sequence[float] | None  # what the numbers count to; None is the image's own pixels


class Shown(NamedTuple):
    """An image file, or a page of a PDF."""

    file: File
    hash: str
    width: int = 0
    height: int = 0
    page: int | None = None


class Item(NamedTuple):
    kind: str  # how it is asked and scored
    question: str  # without its options
    text: str  # what the model reads, with a mark for each image; empty if that depends on the model or the pages
    references: Sequence[str | bytes]  # its images or its PDF, as the row gives them
    answers: Sequence[str] = ()
    choices: Choices | None = None
    right_options: Sequence[int] = ()  # in place of `choices.right`, where a question may have several
    target: Target | None = None
    system: str | None = None
    with_context: str = ""  # where `text` is empty, the question and whatever else its row adds to it
    answer_format: str = ""
    answerable: bool | None = None  # only in benchmarks of twins
    counterpart: str | None = None
    document: str | None = None
    groups: Sequence[str] = ()
    id: str = ""
    prompt: str | None = None  # the name of the prompt around `text`; empty for none, and None goes by the kind
    for_judge: str = ""  # a caption that stands for the image, or the row's own prompt for the judge
    first_pass: str | None = None  # in a circular benchmark, the id of this question before its options were rotated
    language: str = ""  # to translate the question into
    translation: str = ""  # if it is known already
    # The rest is filled in as it is read.
    layout: str = ""
    benchmark: str = ""
    subject: str = ""
    source_file: str = ""
    source_row: int = 0
    files: Sequence[File] = ()
    shown: Sequence[Shown] = ()


def text_field(fields: Fields, name: str) -> str:
    value = fields.get(name)
    if not isinstance(value, str | int | float) or not (text := normalised(str(value)).strip()):
        raise BadRow("no_text", f"It has no text in `{name}`.")
    return text


def groups_of(**values: Any) -> list[str]:
    """A value may be a list, or missing."""
    listed = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    return list(
        dict.fromkeys(
            f"{name}={value}" for name, values in listed.items() for value in values if value not in (None, "")
        )
    )


def as_list(value: Any) -> list[Any]:
    """Several benchmarks keep a list as Python's text for it. Anything else is a list of one."""
    if isinstance(value, str) and value.startswith("["):
        try:
            with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
                value = ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return [value]
    return value if isinstance(value, list) else [value]
