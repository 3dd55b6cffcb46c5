"""Small tasks that SmolVLM-256M can learn on a CPU: pictures of a few discs of one colour."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")
_CELL, _CELLS = 128, 4


class Picture(NamedTuple):
    name: str
    colour: str
    count: int


def draw_pictures(folder: Path, count: int, seed: int) -> Iterator[Picture]:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    for number in range(count):
        picture = Picture(f"{seed}-{number}.png", rng.choice(COLOURS), rng.randint(1, 4))
        image = Image.new("RGB", (_CELL * _CELLS,) * 2, "white")
        for cell in rng.sample(range(_CELLS**2), picture.count):
            centre = [_CELL * (place + 0.5) + rng.randint(-8, 8) for place in divmod(cell, _CELLS)]
            ImageDraw.Draw(image).circle(centre, rng.randint(36, 54), picture.colour)
        image.save(folder / picture.name)
        yield picture
