"""Screenshots, scripted verifiers that answer in their own frames, and the gui flow run in process."""

import json
import random
import re

from PIL import Image, ImageDraw

from tests.helpers import write_jsonl
from tests.pdf_runs import run_flow

MODELS = {"UI-Venus-Ground-7B": "ui-venus", "GTA1-7B": "gta1", "Qwen3-VL-8B": "qwen3-vl", "writer": None}


def screenshot(path, size=(320, 200), seed=0):
    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    for _ in range(8):
        x, y = rng.randrange(size[0]), rng.randrange(size[1])
        ImageDraw.Draw(image).rectangle((x, y, x + size[0] // 6, y + size[1] // 12), fill=tuple(rng.randbytes(3)))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, compress_level=1)
    return path


def said(call, point):
    """How the model that was asked would give a point from 0 to 1, in the frame of the image that it got."""
    if point is None:
        return "I cannot find it."
    profile = MODELS[call.model]
    width, height = (1000, 1000) if profile == "qwen3-vl" else call.size
    x, y = round(point[0] * width), round(point[1] * height)
    box = [x - 4, y - 4, x + 4, y + 4]
    return {"ui-venus": str(box), "gta1": f"({x},{y})", "qwen3-vl": json.dumps([{"bbox_2d": box}])}[profile]


def sample(id, point=(0.5, 0.5), first="label", second="label", image="s.png", **fields):
    """Its instruction tells `as_told` what each verifier is to say."""
    points = [point if one == "label" else one for one in (first, second)]
    words = " ".join("/".join(map(str, one)) if one else "none" for one in points)
    place = {"point": point} if "box" not in fields else {}
    return {"id": id, "image": image, "instruction": f"Open {id} {words} now"} | place | fields


def told(text, place):
    word = re.search(r"Open \S+ (\S+) (\S+) now", text)[1 + place]
    return None if word == "none" else list(map(float, word.split("/")))


def as_told(call):
    if call.model == "writer":
        return {"korean": "번역: " + re.search(r"<text>\n(.*)\n</text>", call.text, re.DOTALL)[1]}
    return said(call, told(call.text, call.model != "UI-Venus-Ground-7B"))


def write_samples(folder, rows, name="data.jsonl", size=(320, 200)):
    for image in {row["image"] for row in rows if isinstance(row, dict)} - {"missing.png"}:
        if not (folder / image).exists():
            screenshot(folder / image, size, seed=image)
    write_jsonl(folder / name, rows)
    return folder


def verifiers(first, second=None, names=("UI-Venus-Ground-7B", "GTA1-7B")):
    urls = first.url, (second or first).url
    roles = zip(("first", "second"), urls, names, strict=True)
    return [one for role, url, name in roles for one in (f"models.{role}.url={url}", f"models.{role}.name={name}")]


def run_gui(source, output, server, *assignments, runner=None):
    return run_flow("gui", source, output, *(verifiers(server) if server else ()), *assignments, runner=runner)
