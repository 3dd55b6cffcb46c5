"""What every layout gives, and the values that they all read alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jori.tasks.data.readers.records import BadRow

Fields = dict[str, Any]
Place = tuple[float, ...]
_FARTHEST = 1e9


class Call(NamedTuple):
    """One action, in jori's vocabulary."""

    name: str
    places: tuple[Place, ...] = ()
    arguments: tuple[str, ...] = ()  # as they are printed
    domain: str | None = None  # that its spelling gave away


class Question(NamedTuple):
    """Its places are still as the file wrote them."""

    image: str
    task: str
    instruction: str
    space: str | None  # that the layout declares, if any
    place: Place = ()
    calls: Sequence[Call] = ()
    unchecked: str | None = None  # where only the layout can tell
    domain: str | None = None
    resolution: Place | None = None  # of the screen, if the conversation tells it to the model

    @property
    def places(self) -> list[Place]:
        return [place for call in self.calls for place in call.places] + ([self.place] if self.place else [])


class Layout(NamedTuple):
    recognises: Callable[[Fields], bool]
    # Raises a BadRow for the whole record, or gives one in the place of a question.
    questions: Callable[[Fields], Sequence[Question | BadRow]]
    box: str = "xyxy"


def read_place(value: Any, *lengths: int) -> Place:
    if not isinstance(value, list | tuple) or len(value) not in lengths:
        raise BadRow("invalid_label", f"A place is not a list of {' or '.join(map(str, lengths))} numbers.")
    for number in value:
        if type(number) not in (int, float) or not -_FARTHEST < number < _FARTHEST:
            raise BadRow("invalid_label", "A coordinate is not a finite number.")
    return tuple(value)


def read_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRow("no_instruction" if value is None else "wrong_type", f"The {what} is absent, or is not text.")
    return value


def read_images(fields: Fields) -> list[str]:
    value = fields.get("image") or fields.get("images") or fields.get("image_path")
    if isinstance(value, str):
        return [value]
    images = value if isinstance(value, list) else [value]
    paths: list[Any] = [image.get("path") if isinstance(image, dict) else image for image in images]
    if not all(path and isinstance(path, str) for path in paths):
        raise BadRow("no_image", "The row has no path of a screenshot in `image`.")
    return paths


def read_image(fields: Fields) -> str:
    image, *others = read_images(fields)
    if others:
        raise BadRow("unpaired_images", "The row has one question, but several screenshots.")
    return image


def each(read: Callable[[Any], Sequence[Question]], items: Sequence[Any]) -> list[Question | BadRow]:
    """A bad item costs only itself."""
    questions: list[Question | BadRow] = []
    for item in items:
        try:
            questions += read(item)
        except BadRow as bad:
            questions.append(bad.with_traceback(None))
    return questions
