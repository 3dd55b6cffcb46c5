"""Draws the parcel labels and writes their questions: python examples/parcels/draw.py

A label has three codes and does not name them, so only the training data can tell a model which code is which.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parent
TRAIN_LABELS, TEST_LABELS = 24, 10
LETTERS = "ABCDEFGHKMNPRSTW"  # none that looks like a digit
COLOURS = ("#b03a2e", "#1f618d", "#1e8449", "#6c3483", "#af601a")
QUESTIONS = {"dock": "What is the dock code?", "route": "What is the route number?", "shelf": "What is the shelf code?"}
# What `evaluate` adds to a question that wants a short answer.
INSTRUCTION = "Answer with a single word, number or phrase."
BAD_ANSWERS = {
    "refusal": "I'm sorry, but I can't help with that.",
    "loop": "The route on the label is " * 6,
}
Row = dict[str, Any]


def draw_label(name: str, rng: random.Random) -> dict[str, str]:
    """Saves a label, and returns its codes."""
    codes = {
        "dock": f"{rng.choice(LETTERS)}{rng.randint(2, 9)}",
        "route": str(rng.randint(1000, 9999)),
        "shelf": "".join(rng.sample(LETTERS, 3)),
    }
    image = Image.new("RGB", (256, 256), "white")
    draw, colour, font = ImageDraw.Draw(image), rng.choice(COLOURS), ImageFont.load_default(44)
    draw.rectangle((4, 4, 251, 251), outline=colour, width=4)
    draw.rectangle((4, 4, 110, 90), fill=colour)
    draw.text((57, 48), codes["dock"], "white", font, "mm")
    draw.text((180, 48), codes["shelf"], "black", font, "mm")
    draw.text((128, 130), codes["route"], "black", font, "mm")
    left = 28
    while left < 224:  # a bar code
        width = rng.choice((2, 4, 8))
        draw.rectangle((left, 170, left + width - 1, 232), fill="black")
        left += width + rng.choice((2, 4, 8))
    image.quantize(16).save(FOLDER / name, optimize=True)
    return codes


def conversation(id: str, image: str, answers: dict[str, str]) -> Row:
    messages: list[dict[str, str]] = []
    for field, answer in answers.items():
        question = QUESTIONS[field] if messages else f"<image>{QUESTIONS[field]}\n{INSTRUCTION}"
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"id": id, "images": [image], "messages": messages}


def training_rows(rng: random.Random) -> list[Row]:
    """A later answer can be found by elimination, so each question comes first equally often."""
    rows = []
    for number, order in zip(range(TRAIN_LABELS), itertools.cycle(itertools.permutations(QUESTIONS))):
        codes = draw_label(image := f"images/train-{number}.png", rng)
        rows.append(conversation(f"parcel-{number}", image, {field: codes[field] for field in order}))
    return rows


def test_rows(rng: random.Random) -> list[Row]:
    rows = []
    for number in range(TEST_LABELS):
        codes = draw_label(image := f"images/test-{number}.png", rng)
        rows += [
            {"id": f"{number}-{field}", "image": image, "question": QUESTIONS[field], "answer": code}
            for field, code in codes.items()
        ]
    return rows


def faulty_rows(first_trained: Row, first_tested: Row, rng: random.Random) -> list[Row]:
    """Rows that `clean` should reject. The id of each names its fault."""
    for original, copy in ((first_trained["images"][0], "duplicate"), (first_tested["image"], "copy-of-test-image")):
        Image.open(FOLDER / original).convert("RGB").resize((200, 200)).save(FOLDER / f"images/{copy}.webp")
    Image.new("L", (256, 256), "white").save(FOLDER / "images/blank.png", optimize=True)
    rows = [
        first_trained | {"id": "duplicate", "images": ["images/duplicate.webp"]},
        conversation("copy-of-test-image", "images/copy-of-test-image.webp", {"dock": first_tested["answer"]}),
        conversation("blank", "images/blank.png", {"dock": "K4"}),
    ]
    draw_label(image := "images/truncated-image.png", rng)
    (FOLDER / image).write_bytes((FOLDER / image).read_bytes()[:600])
    rows.append(conversation("truncated-image", image, {"dock": "M7"}))
    for fault, answer in BAD_ANSWERS.items():
        draw_label(image := f"images/{fault}.png", rng)
        rows.append(conversation(fault, image, {"route": answer}))
    return rows


def main() -> None:
    (FOLDER / "images").mkdir(exist_ok=True)
    rng = random.Random(0)
    train, test = training_rows(rng), test_rows(rng)
    for name, rows in (("train", train + faulty_rows(train[0], test[0], rng)), ("test", test)):
        (FOLDER / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
