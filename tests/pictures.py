"""Pictures drawn for tests of near copies."""

import io
import random

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_WORDS = "total assets revenue quarter growth margin cash net income region share index rate cost".split()


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def scaled(image, factor):
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.LANCZOS)


def scene(seed, size=(320, 240)):
    """Smooth shapes with some grain, like a photo."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    return Image.blend(shapes, Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8)), 0.05)


def page(seed, figure="150.9", lines=12, size=(480, 640)):
    image, rng = Image.new("RGB", size, "white"), random.Random(seed)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    draw.text((40, 40), f"Direct investment was {figure} billion", "black", font)
    for line in range(1, lines):
        draw.text((40, 40 + 30 * line), " ".join(rng.choices(_WORDS, k=6)), "black", font)
    return image


def chart(heights, colour="steelblue"):
    image = Image.new("RGB", (400, 300), "white")
    draw = ImageDraw.Draw(image)
    draw.line([(30, 20), (30, 270), (380, 270)], "black", 2)
    for place, height in enumerate(heights):
        draw.rectangle((50 + 60 * place, 270 - height, 90 + 60 * place, 270), colour)
    return image


def undecodable_jpeg():
    """Whole as a container, but with a Huffman table that cannot exist."""
    content = encoded(scene(0), "JPEG")
    table = content.index(b"\xff\xc4") + 5
    return content[:table] + b"\xff" * 16 + content[table + 16 :]
