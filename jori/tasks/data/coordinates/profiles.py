"""How each grounding model is asked, the frame that it sees, and how its reply is read."""

import re
from pathlib import Path
from typing import NamedTuple, get_args

from jori.infra.errors import UserError
from jori.infra.models.requests import Picture, Request
from jori.schemas.gui import Profile
from jori.tasks.data.images.load import smart_resize
from jori.tasks.data.prompts import Prompts, fill, named

GUI_PROMPTS = Path(__file__).with_name("prompts")  # a model is evaluated in the words that it was trained on

# Every repeat is bounded, so a search takes linear time whatever the reply holds.
_GAP = r"\s{0,32}+"
_NUMBER = rf"{_GAP}(-?(?:[0-9]{{1,9}}+(?:\.[0-9]{{0,20}}+)?|\.[0-9]{{1,20}}+)){_GAP}"
_TWO = f"{_NUMBER},{_NUMBER}"
_POINT = rf"[\[(]{_TWO}[\])]"
_BOX = rf"[\[(]{_TWO},{_TWO}[\])]"
_CORNERS = f"{_POINT}{_GAP},{_GAP}{_POINT}"
_CLICK = rf"\({_GAP}x{_GAP}={_NUMBER},{_GAP}y{_GAP}={_NUMBER}[,)]"
_IN_JSON = rf"""["'](?:point_2d|bbox_2d|coordinate)["']{_GAP}:{_GAP}(?:\[{_GAP})?(?:{_BOX}|{_POINT})"""
_ALONE = rf"\A{_GAP}(?:```(?:json)?{_GAP})?(?:\[{_GAP})?(?:{_BOX}|{_POINT})"
_TAGGED = f"<box>{_TWO},{_TWO}</box>|<point>{_TWO}</point>"
_LATEX_BRACKETS = re.compile(r"\\(?:left|right|[,; ]|(?=[()\[\]]))")
ANY_PLACE = re.compile(f"{_TAGGED}|{_IN_JSON}|{_CLICK}|{_BOX}|{_CORNERS}|{_POINT}")


class _ProfileSpec(NamedTuple):
    factor: int
    min_pixels: int
    max_pixels: int
    max_tokens: int
    place: re.Pattern[str]
    scale: tuple[int, int] | None = None  # what its coordinates count to, if not the frame's pixels
    has_system: bool = False


_SPECS: dict[Profile, _ProfileSpec] = {
    # A bare pair is not read: that is UI-Venus 1.5, which counts in thousandths.
    "ui-venus": _ProfileSpec(28, 2_000_000, 4_800_000, 128, re.compile(f"{_BOX}|{_CORNERS}")),
    "ui-venus-72b": _ProfileSpec(28, 3_110_400, 48_000_000, 128, re.compile(f"{_BOX}|{_CORNERS}")),
    "gta1": _ProfileSpec(28, 3_136, 8_847_360, 32, re.compile(f"{_BOX}|{_CORNERS}|{_POINT}|{_CLICK}"), has_system=True),
    # It also writes prose and labels, where a pair of numbers may be anything.
    "qwen3-vl": _ProfileSpec(32, 4_096, 16_777_216, 256, re.compile(f"{_IN_JSON}|{_ALONE}"), scale=(1000, 1000)),
}


PROFILES: tuple[Profile, ...] = get_args(Profile)
_QUANTISED = r"(?:[-_.:](?:awq|gptq|gguf|fp8|bf16|int[48]|[48]bit|i?q\d\w*|latest))*/?$"
_MODELS: dict[Profile, str] = {
    "ui-venus": f"ui-venus-ground-7b{_QUANTISED}",
    "ui-venus-72b": f"ui-venus-ground-72b{_QUANTISED}",
    "gta1": f"gta1-7b(?:-2507)?{_QUANTISED}",
    "qwen3-vl": "qwen3-vl",  # its coordinates do not depend on the frame
}
_RE_RELEASED = re.compile(r"salesforce\W+gta1-7b(?!-2507)", re.IGNORECASE)  # another model than HelloKKMe's
_FAMILIES = re.compile("gta1|ui-venus-ground", re.IGNORECASE)


def frame_size(profile: Profile, width: int, height: int) -> tuple[int, int]:
    """What the client resizes a screenshot to."""
    spec = _SPECS[profile]
    return smart_resize(width, height, spec.factor, spec.min_pixels, spec.max_pixels)


def point_request(
    profile: Profile, prompts: Prompts, picture: Picture, frame: tuple[int, int], instruction: str
) -> Request:
    spec = _SPECS[profile]
    size = {"width": str(frame[0]), "height": str(frame[1])}
    system = fill(prompts, f"{profile}-system", "en", **size) if spec.has_system else None
    question = fill(prompts, profile, "en", instruction=instruction)
    return Request("point", [picture, question], spec.max_tokens, system=system, start_will_do=True)


def first_place(pattern: re.Pattern[str], reply: str) -> list[float] | None:
    """Outside the reply's thinking, as it is written."""
    answer = reply.rpartition("</think>")[2].partition("<think>")[0]
    found = pattern.search(_LATEX_BRACKETS.sub("", answer) if "\\" in answer else answer)
    return [float(number) for number in found.groups() if number] if found else None


def read_point(profile: Profile, reply: str, frame: tuple[int, int]) -> tuple[float, float] | None:
    """The reply's first place, or its centre, on axes of 0 to 1. It may lie outside the image."""
    spec = _SPECS[profile]
    place = first_place(spec.place, reply)
    if not place or set(place) == {-1} or place == [0, 0, 0, 0]:  # how these models say that it is not there
        return None
    width, height = spec.scale or frame
    return (place[0] + place[-2]) / 2 / width, (place[1] + place[-1]) / 2 / height


def profile_prompts(prompts: Prompts, *profiles: str) -> Prompts:
    return named(prompts, *profiles, *(f"{profile}-system" for profile in profiles))


def profile_by_name(name: str, setting: str) -> Profile | None:
    """Refuses another size or release of a known model: with the wrong frame or prompt it would only seem weak."""
    for profile, pattern in _MODELS.items():
        if re.search(pattern, name, re.IGNORECASE) and not _RE_RELEASED.search(name):
            return profile
    if _FAMILIES.search(name):
        raise UserError(
            f"{name} is a variant whose prompt and pixel limits jori does not know. Compare its model card with the "
            f"profiles in docs/gui.md, and name one that fits: --set {setting}= one of {', '.join(PROFILES)}."
        )
    return None
