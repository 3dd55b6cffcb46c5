"""What every layout gives, and the parts that they read alike: places, screenshots and the turns of a conversation."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import Conversation, Message, to_json
from jori.tasks.data.conversations.messages import unsupported
from jori.tasks.data.conversations.reader import read_unplaced
from jori.tasks.data.fields import is_blank, parsed
from jori.tasks.data.readers.records import BadRow

Fields = dict[str, Any]
Place = tuple[float, ...]
NO_STEP_INSTRUCTION = "no_step_instruction"
# Each step repeats the goal and the steps before it, so these bound what a record can grow to.
MAX_STEPS, MAX_GOAL_CHARS = 1000, 10_000
_MAX_COORDINATE = 1e9
_NUMBER = r"""\s{0,9}(?:["']?(?:[xy][12]?|w|h|width|height)["']? ?[=:] ?)?(-?[0-9]{1,9}(?:\.[0-9]{1,20})?)"""
NUMBERS = rf"{_NUMBER},{_NUMBER}(?:,{_NUMBER},{_NUMBER})?"


class Call(NamedTuple):
    """One action, in jori's vocabulary."""

    name: str
    places: tuple[Place, ...] = ()
    arguments: tuple[str, ...] = ()  # as they are printed
    domain: str | None = None  # that its spelling gave away


class PastStep(NamedTuple):
    """An earlier step of an episode. One that could not be read has nothing."""

    instruction: str = ""
    calls: Sequence[Call] = ()
    resolution: Place | None = None


class Context(NamedTuple):
    """What a step's episode adds to it."""

    id: str | None = None
    goal: str = ""
    history: Sequence[PastStep] | None = None  # None if the source does not tell it
    thought: str = ""
    number: int | None = None  # as the source counts it, where the history is in other rows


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
    context: Context | None = None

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
        if type(number) not in (int, float) or not -_MAX_COORDINATE < number < _MAX_COORDINATE:
            raise BadRow("invalid_label", "A coordinate is not a finite number.")
    return tuple(value)


def place_of(found: re.Match[str]) -> Place:
    return read_place([float(number) for number in found.groups() if number], 2, 4)


def as_size(size: Any) -> Place | None:
    is_size = isinstance(size, list) and len(size) == 2
    return tuple(size) if is_size and all(type(side) in (int, float) and 0 < side < 1e9 for side in size) else None


def stated_size(fields: Fields) -> Place | None:
    return as_size(fields.get("img_size") or fields.get("image_size") or [fields.get("width"), fields.get("height")])


def as_object(value: Any) -> Fields:
    if not isinstance(value := parsed(value), dict):
        raise BadRow("not_an_object", "A part of the episode is not a JSON object.")
    return value


def optional_text(value: Any, what: str) -> str:
    return "" if is_blank(value) and not isinstance(value, str) else read_text(value, what).strip()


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
    if not paths or not all(path and isinstance(path, str) for path in paths):
        raise BadRow("no_image", "The row has no path of a screenshot in `image`.")
    return paths


def read_image(fields: Fields) -> str:
    image, *others = read_images(fields)
    if others:
        raise BadRow("unpaired_images", "The row has one question, but several screenshots.")
    return image


def read_each(read: Callable[[Any], Sequence[Question]], items: Sequence[Any]) -> list[Question | BadRow]:
    """A bad item costs only itself."""
    questions: list[Question | BadRow] = []
    for item in items:
        try:
            questions += read(item)
        except BadRow as bad:
            questions.append(bad.with_traceback(None))
    return questions


_NUMBERED_IMAGE = re.compile(r"Image-\d+: ?<image>")
_BOILERPLATE = re.compile(r"(?:Please generate the next move[^\n]*+\s*+(?:Task:)?)?(?:Instruction:)?", re.IGNORECASE)
HISTORY = re.compile(r"\s?\bPrevious (?:actions|operations) ?:", re.IGNORECASE)
STEP = re.compile(r"^(?:Action|Low-level Instruction|\AStep \d+):", re.MULTILINE | re.IGNORECASE)
_RESOLUTION = re.compile(
    r"(?:screen|display|screenshot)(?:\\?['’]s)? (?:resolution|size)(?: is|:) ?([1-9]\d{1,4}) ?[x×*] ?([1-9]\d{1,4})"
    r'|"display_width_px": ?([1-9]\d{1,4}), ?"display_height_px": ?([1-9]\d{1,4})',
    re.IGNORECASE,
)


class Exchange(NamedTuple):
    image: str
    prompt: str  # without image marks
    replies: list[str]
    system: str
    is_goal: bool  # the prompt is that of a whole episode
    is_learned: bool = True
    resolution: Place | None = None
    thought: str = ""  # within <think>
    is_chained: bool = False  # the turns before it are the earlier steps of its episode


def _as_text(message: Message) -> str:
    return "\n".join([message.text, *(f"<tool_call>{call.as_json()}</tool_call>" for call in message.tool_calls)])


def _turn_texts(fields: Fields) -> list[str]:
    """Of its turns, if it is a conversation that can be read."""
    with suppress(BadRow):
        return list(map(_as_text, read_unplaced(fields).messages))
    return []


def any_turn_matches(fields: Fields, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.search, _turn_texts(fields)))


def read_exchanges(fields: Fields) -> list[Exchange]:
    conversation = read_unplaced(fields)
    if conversation.objects:
        raise unsupported("objects", "which the gui flow does not read. `train` and `multi-image` do")
    system = ""
    prompts: list[str] = []
    replies: list[list[str]] = []
    thoughts: dict[int, str] = {}
    unlearned: set[int] = set()
    for message in conversation.messages:
        if message.role == "system":
            system = message.text
        elif message.role == "user" or (message.role == "tool" and None in message.parts):  # with the next screen
            prompts.append(message.text if message.role == "user" else IMAGE_MARK * message.parts.count(None))
            replies.append([])
        elif message.role == "assistant" and replies:
            if message.weight not in (0, 1):
                raise unsupported("weight", "or `loss_scale` other than 0 and 1, and GUI samples all weigh the same")
            thought, _, reply = _as_text(message).rpartition("</think>")
            replies[-1].append(reply.lstrip("\n"))
            if thought:
                thoughts[len(prompts) - 1] = thought.replace("<think>", "").strip()
            (unlearned.discard if message.weight else unlearned.add)(len(prompts) - 1)  # the last holds the label
    if not prompts:
        raise BadRow("no_instruction", "The row has no conversation with a human turn.")
    images = _current_images(_paths(conversation), prompts)
    is_goal = len(prompts) > 1 and all(prompt.strip() == IMAGE_MARK for prompt in prompts[1:])
    is_episode = is_goal or any(map(HISTORY.search, prompts))
    prompts = [without_images(prompt) for prompt in prompts]
    if is_episode:  # a later prompt may have only the history
        goal = HISTORY.split(prompts[0], maxsplit=1)[0][: MAX_GOAL_CHARS + 1]
        prompts = [f"{goal}\n{prompt}" if HISTORY.match(prompt) else prompt for prompt in prompts]
    # Elsewhere in a prompt, a resolution may be what the instruction is about.
    resolution = _stated_resolution(system or prompts[0].rpartition("</tools>")[0])
    if not resolution and conversation.tools:
        resolution = _stated_resolution(to_json(conversation.tools))
    return [
        Exchange(
            image,
            prompts[0] if is_goal else prompt,
            turn,
            system,
            is_episode,
            index not in unlearned,
            resolution,
            thoughts.get(index, ""),
            is_chained=is_goal,
        )
        for index, (image, prompt, turn) in enumerate(zip(images, prompts, replies, strict=True))
    ]


@lru_cache(256)  # a file's rows share a few system prompts
def _stated_resolution(text: str) -> Place | None:
    found = _RESOLUTION.search(text)
    return tuple(int(side) for side in found.groups() if side) if found else None


def _paths(conversation: Conversation) -> list[str]:
    paths = [picture.source for picture in conversation.images]
    if not paths or not all(path and isinstance(path, str) for path in paths):
        raise BadRow("no_image", "The row has no path of a screenshot. Embedded screenshots are not read.")
    return list(map(str, paths))


def not_learned() -> BadRow:
    return BadRow("not_learned", "The reply is marked, by `loss` or `weight`, as one not to learn.")


def check_learned(exchange: Exchange) -> None:
    if not exchange.is_learned:
        raise not_learned()


def _current_images(images: list[str], prompts: list[str]) -> list[str]:
    """A turn is about the last screenshot shown so far; those before it are history."""
    if len(images) == 1:
        return images * len(prompts)
    current, shown = [], 0
    for prompt in prompts:
        shown += prompt.count(IMAGE_MARK)
        current.append(shown)
    if current[0] and shown == len(images) and not current[0] == len(images) == len(prompts):
        return [images[count - 1] for count in current]
    if len(images) == len(prompts):
        return images
    raise BadRow("unpaired_images", f"The row's {len(images)} screenshots match neither its marks nor its turns.")


def without_images(text: str) -> str:
    if "Image-" in text:
        text = _NUMBERED_IMAGE.sub("", text)
    return text.replace(IMAGE_MARK, "").strip()


def without_boilerplate(prompt: str) -> str:
    return _BOILERPLATE.sub("", prompt, count=1).strip()


def tagged(text: str, tag: str) -> list[str]:
    """What stands within each pair of these tags."""
    return [piece.partition(f"</{tag}>")[0].strip() for piece in text.split(f"<{tag}>")[1:]]


def step_in(prose: str) -> str:
    """What follows the observation and the thought."""
    _, *steps = STEP.split(prose)
    return steps[-1].strip() if steps else ""
