"""Made-up questions about images, a scripted verifier, and the multi-image flow run in process."""

import random
import re

from tests.helpers import photo, write_jsonl
from tests.pdf_runs import run_flow

METHODS = ("replace_image", "remove_image", "none_option", "delete_option")
ANIMALS = "cat dog horse sheep rabbit otter zebra camel tiger panda".split()
NONE = re.compile(r"None of|정답.* ?없음")


def only(*methods):
    return [f"methods.{method}=0" for method in METHODS if method not in methods]


def verifier(server):
    return [f"models.verifier.url={server.url}", "models.verifier.name=large"]


def script(answerable=lambda call: False, needed=()):
    def answer(call):
        if call.schema == "Needs":
            return {"check": "I looked.", "needed_images": list(needed)}
        return {"check": "I tried it.", "answerable": answerable(call)}

    return answer


def chat(id, *texts, images=2):
    turns = [{"from": ("human", "gpt")[place % 2], "value": text} for place, text in enumerate(texts)]
    return {"id": id, "images": [f"{id}-{number}.jpg" for number in range(1, images + 1)], "conversations": turns}


def quiz(id, options, answer, question="Which animal is in the second image?", images=2):
    names = [f"{id}-{number}.jpg" for number in range(1, images + 1)]
    marks = "<image>" * (images - "".join([question, *options]).count("<image>"))
    return {"idx": id, "question": marks + question, "options": options, "answer": answer, "image_list": names}


def mixed_rows(count, first=0):
    """Every other row is multiple-choice."""
    rows = []
    for number in range(first, first + count):
        rng = random.Random(number)
        free = chat(f"r{number}", f"<image><image>What is the {rng.choice(ANIMALS)} in image 2 doing?", "Sleeping.")
        rows.append(free if number % 2 else quiz(f"r{number}", rng.sample(ANIMALS, 4), rng.choice("ABCD")))
    return rows


def write_source(folder, rows, name="rows.jsonl"):
    """With another picture for each name that has none yet."""
    write_jsonl(folder / name, rows)
    for row in rows:
        numbered = [value for field, value in row.items() if re.fullmatch(r"image_\d", field)]
        for image in row.get("images") or row.get("image_list") or numbered:
            if not (folder / image).exists():
                (folder / image).write_bytes(photo(32, 24, seed=image))
    return folder


def run_twins(source, output, *assignments, runner=None):
    return run_flow("multi-image", source, output, *assignments, runner=runner)


def twins_of(result):
    return {row["counterpart"]: row for row in result.kept if row["method"]}


def said(row, turn=0):
    return [message["content"] for message in row["messages"] if message["role"] != "system"][2 * turn : 2 * turn + 2]


def options_of(row):
    return dict(re.findall(r"^([A-Z])\. (.*)$", said(row)[0], re.MULTILINE))


def picked(row):
    """The text of the option that its answer picks, if any."""
    letter = re.match(r"([A-Z])(?:\. |$)", said(row)[1])
    return letter and options_of(row)[letter[1]]
