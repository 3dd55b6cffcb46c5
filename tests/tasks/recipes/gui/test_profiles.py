"""The resize rule, and how each grounding model is asked and read."""

import json
import math
import random
from pathlib import Path

import pytest

from jori.infra.errors import UserError
from jori.infra.models.requests import Picture
from jori.tasks.data.coordinates import profiles
from jori.tasks.data.coordinates.profiles import frame_size, point_request, profile_by_name, read_point
from jori.tasks.data.images.load import smart_resize
from jori.tasks.data.prompts import default_prompts, load_prompts

PROFILES = ("ui-venus", "gta1", "qwen3-vl")
FRAME = (2000, 500)


@pytest.mark.parametrize(
    ("profile", "size", "frame"),
    [
        ("gta1", (1920, 1080), (1932, 1092)),
        ("ui-venus", (1280, 720), (1904, 1064)),
        ("ui-venus", (3840, 2160), (2912, 1624)),
        ("ui-venus-72b", (1920, 1080), (2352, 1344)),
        ("ui-venus-72b", (3840, 2160), (3836, 2156)),
        ("qwen3-vl", (1920, 1080), (1920, 1088)),
        ("qwen3-vl", (1280, 720), (1280, 704)),
        ("gta1", (1, 1), (56, 56)),
    ],
)
def test_frames_are_those_of_the_models_own_processors(profile, size, frame):
    assert frame_size(profile, *size) == frame
    assert frame_size(profile, *size[::-1]) == frame[::-1]


@pytest.mark.parametrize("size", [(2001, 10), (10, 2001), (0, 10), (0, 0)])
def test_an_aspect_above_200_is_refused(size):
    assert smart_resize(2000, 10, 28, 3136, 10**6) == (1988, 28)
    with pytest.raises(ValueError, match="aspect"):
        smart_resize(*size, 28, 3136, 10**6)


def test_a_resize_keeps_the_shape_within_the_limits():
    rng = random.Random(0)
    for _ in range(5000):
        size, factor = (rng.randint(100, 9000), rng.randint(100, 9000)), rng.choice([28, 32])
        least, most = rng.choice([(3136, 1_003_520), (2_000_000, 4_800_000), (4096, 16_777_216)])
        resized = smart_resize(*size, factor, least, most)
        assert least <= math.prod(resized) <= most
        scales = [1, *(math.sqrt(area / math.prod(size)) for area in (least, most))]
        assert any(
            all(new % factor == 0 and abs(new - old * scale) <= factor for old, new in zip(size, resized, strict=True))
            for scale in scales
        )


@pytest.mark.parametrize("profile", PROFILES)
def test_a_request_is_the_picture_and_then_the_instruction(profile):
    picture, prompts = Picture("hash", None), default_prompts(Path(profiles.__file__).parent / "prompts")
    request = point_request(profile, prompts, picture, (1932, 1092), "Open {{ width }} 설정")
    assert (request.purpose, request.temperature, request.parts[0]) == ("point", 0, picture)
    if profile == "gta1":
        assert request.parts[1:] == ["Open {{ width }} 설정"] and "height 1092 and width 1932" in request.system
    else:
        assert "Open {{ width }} 설정" in request.parts[1] and request.system is None


def test_a_makers_prompt_is_taken_from_a_file_as_it_was_published(tmp_path):
    (tmp_path / "gta1-system.en.txt").write_text("It is {height} high and {width} wide. {x,y}\n")
    (tmp_path / "ui-venus.en.txt").write_text('Box "{}" for me.\n')
    prompts, picture = load_prompts(profiles.GUI_PROMPTS, str(tmp_path)), Picture("hash", None)
    assert point_request("gta1", prompts, picture, FRAME, "Save").system == "It is 500 high and 2000 wide. {x,y}"
    assert point_request("ui-venus", prompts, picture, FRAME, "{} {width}").parts[1] == 'Box "{} {width}" for me.'


def test_a_name_gives_a_profile_only_for_a_known_variant():
    known = {"HelloKKMe/GTA1-7B": "gta1", "Salesforce/GTA1-7B-2507": "gta1", "/m/gta1-7b-Q4_K_M.gguf": "gta1"}
    known |= {"inclusionAI/UI-Venus-Ground-7B": "ui-venus", "UI-Venus-Ground-72B": "ui-venus-72b", "other": None}
    assert {name: profile_by_name(name, "gui.profile") for name in known} == known
    for name in ("Salesforce/GTA1-7B", "Salesforce/GTA1-32B", "GTA1-72B", "GTA1-7B-2601", "UI-Venus-Ground-3B"):
        with pytest.raises(UserError, match=r"variant.*gui\.profile="):
            profile_by_name(name, "gui.profile")


FORMS = {
    "ui-venus": [
        "[{x1},{y1},{x2},{y2}]",
        "It is at [{x1}, {y1}, {x2}, {y2}].",
        "<|box_start|>({x1},{y1}),({x2},{y2})<|box_end|>",
        '```json\n[{{"bbox_2d": [{x1}, {y1}, {x2}, {y2}], "label": "a"}}]\n```',
    ],
    "gta1": ["({x},{y})", " ( {x}, {y} )\n", "[{x}, {y}]", "pyautogui.click(x={x}, y={y})", "({x1},{y1}),({x2},{y2})"],
    "qwen3-vl": [
        '```json\n[\n\t{{"point_2d": [{x}, {y}], "label": "a"}},\n\t{{"point_2d": [1, 2]}}\n]\n```',
        '[{{"label": "cell (3, 4)", "bbox_2d": [{x1}, {y1}, {x2}, {y2}]}}]',
        '<tool_call>\n{{"name": "computer_use", "arguments": {{"coordinate": [{x}, {y}]}}}}\n</tool_call>',
        '<think>Not {{"point_2d": [1, 2]}}.</think>\n{{"point_2d": [\n  {x},\n  {y}\n]}}',
        "[{x}, {y}]",
    ],
}


@pytest.mark.parametrize(("profile", "form"), [(profile, form) for profile in FORMS for form in FORMS[profile]])
def test_a_reply_is_read_in_its_own_space_even_outside_the_image(profile, form):
    rng = random.Random(form)
    for _ in range(200):
        frame = frame_size(profile, rng.randint(300, 4000), rng.randint(300, 4000))
        width, height = (1000, 1000) if profile == "qwen3-vl" else frame
        x, y = (rng.randint(-50, side + 50) + rng.choice([0, 0.5]) for side in (width, height))
        reply = form.format(x=x, y=y, x1=x - 9, y1=y - 3, x2=x + 9, y2=y + 3)
        assert read_point(profile, reply, frame) == pytest.approx((x / width, y / height))


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot find it among the 12, 13 icons.",
        "[]",
        "[-1,-1]",
        "[-1, -1, -1, -1]",
        "[0,0,0,0]",
        "[x1,y1,x2,y2]",
        "[10, 20, 30]",
        "[10, 20, 30, 4",
        "[1, 2, 3, 4, 5]",
        "(nan, inf)",
        f"[{'9' * 400}, 1, 2, 3]",
        '<think>Maybe {"bbox_2d": [1, 2, 3, 4]}',
        '{"point_2d": null}',
    ],
)
def test_a_refusal_or_a_broken_reply_is_no_point(profile, reply):
    assert read_point(profile, reply, FRAME) is None


def test_numbers_that_mean_something_else_are_no_point():
    assert read_point("ui-venus", "[500,500]", FRAME) is None
    assert read_point("qwen3-vl", "The screen (1920, 1080) has no such button.", FRAME) is None


@pytest.mark.parametrize("profile", PROFILES)
def test_a_cut_reply_gives_the_same_point_or_none(profile):
    for form in (form for form in FORMS[profile] if "),(" not in form):  # the first corner alone is a point
        reply = form.format(x=123, y=456, x1=120, y1=450, x2=126, y2=462)
        read = {read_point(profile, reply[:end], FRAME) for end in range(len(reply))}
        assert read <= {None, read_point(profile, reply, FRAME)}


@pytest.mark.parametrize("profile", PROFILES)
def test_any_text_gives_finite_numbers_or_nothing(profile):
    rng, pieces = random.Random(1), [*"[](),.- 19", "[1,2,", "3,4]", '"point_2d":', "</think>", "x=", "1e999", "٣"]
    points = [read_point(profile, "".join(rng.choices(pieces, k=12)), FRAME) for _ in range(5000)]
    assert any(points) and json.dumps(points, allow_nan=False)
