"""How the model is asked for a place on a screen, and how its reply is read."""

from typing import NamedTuple

from jori.infra.errors import UserError
from jori.infra.models.requests import Picture, Request
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.gui import Profile
from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.data.coordinates.conventions import CONVENTIONS, Convention, read_place
from jori.tasks.data.coordinates.profiles import (
    ANY_PLACE,
    PROFILES,
    first_place,
    frame_size,
    point_request,
    profile_by_name,
    read_point,
)
from jori.tasks.data.prompts import Prompts, fill, fill_one_of, named
from jori.tasks.data.questions.choices import comparable
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.evaluation.answers import final_answer
from jori.tasks.evaluation.items import Item, Shown
from jori.tasks.evaluation.model import Model

_BY_FAMILY = dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3-vl")
_BY_FAMILY |= {"qwen2_5_vl": "qwen2.5-vl", "idefics3": "0-1", "smolvlm": "0-1"}
_UNITS = {"qwen3-vl": "from 0 to 1000", "qwen2.5-vl": "in pixels", "0-1": "from 0 to 1"}
_MAX_TOKENS = 128
_NOWHERE = [-1.0, -1.0]


class Pointer(NamedTuple):
    convention: Convention  # a profile that counts pixels does so in a frame of its own
    profile: Profile | None = None
    trained: bool = False  # by jori, so it gets the gui flow's prompts and nothing more

    def frame(self, shown: Shown) -> tuple[int, int] | None:
        """The size to send, if its numbers depend on that."""
        if not self.convention.counts_pixels:
            return None
        if self.profile:
            return frame_size(self.profile, shown.width, shown.height)
        return self.convention.frame(shown.width, shown.height)


def choose_pointer(model: Model, settings: EvaluateSettings) -> Pointer:
    if trained := model.notes.get("coordinates"):
        return Pointer(Convention(trained["convention"], trained["max_pixels"]), trained=True)
    profile, name = settings.gui.profile, str(settings.gui.coordinates or "")
    if profile and name:
        raise UserError("gui.profile and gui.coordinates both say how the model points. Set one of them.")
    if not (profile or name):
        profile = profile_by_name(model.name, "gui.profile")
        name = _BY_FAMILY.get(model.family or "") or "qwen2.5-vl" * ("qwen2.5-vl" in model.name.lower())
    if profile:
        return Pointer(Convention("qwen3-vl" if profile == "qwen3-vl" else "qwen2.5-vl"), profile)
    if not name:
        raise UserError(
            f"Say how {model.name} points: --set gui.coordinates= one of {', '.join(CONVENTIONS)}, "
            f"or gui.profile= one of {', '.join(PROFILES)}."
        )
    return Pointer(Convention(name, settings.max_pixels) if settings.max_pixels else Convention(name))


def place_request(pointer: Pointer, prompts: Prompts, item: Item, picture: Picture) -> Request:
    shown, is_point = item.shown[0], item.kind == "point"
    if pointer.profile and is_point:
        frame = pointer.frame(shown) or (shown.width, shown.height)
        request = point_request(pointer.profile, prompts, picture, frame, item.question)
    else:
        task, instruction = "grounding" if is_point else "grounding_box", marks.unmarked(item.question)
        question = fill_one_of(prompts, task, language_of(instruction), 0, instruction=instruction)
        if not pointer.trained:
            wanted = f"{'[x, y]' if is_point else '[x1, y1, x2, y2]'} {_UNITS[pointer.convention.name]}"
            question = fill(prompts, "place", "en", question=question, wanted=wanted)
        request = Request("point", [picture, f"\n{question}"], _MAX_TOKENS)
    if item.layout == "osworld-g" and not pointer.trained:
        return request._replace(parts=[picture, fill(prompts, "absent", "en", question=str(request.parts[1]))])
    return request


def read_reply(pointer: Pointer, prompts: Prompts, shown: Shown, reply: str, kind: str) -> list[float] | None:
    """A point or a box on axes of 0 to 1. A reply that says it is not there gives a negative point."""
    refusals = ["[]", "```json[]```", *named(prompts, "not_on_screen").values()]
    written = first_place(ANY_PLACE, reply)
    if comparable(final_answer(reply)) in map(comparable, refusals) or (written and max(written) < 0):
        return _NOWHERE
    frame = pointer.frame(shown)
    if pointer.profile and kind == "point":
        point = read_point(pointer.profile, reply, frame or (shown.width, shown.height))
        return list(point) if point else None
    if pointer.profile and frame:
        return written and [value / frame[index % 2] for index, value in enumerate(written)]
    return read_place(reply, pointer.convention, shown.width, shown.height)
