"""A few conversations with pictures, and the train flow on them."""

import transformers

from jori.cli import exit_status
from tests.helpers import photo, read_table, write_jsonl
from tests.processes import set_flags
from tests.tiny_models import tiny_model

SMALL = ["max_length=128", "packs_a_step=2", "optimiser.learning_rate=0.01", "held_out.share=0.2", "held_out.packs=2"]


def tied_model(folder):
    """Its head is its embedding, as in the smaller Qwen3-VLs."""
    config = transformers.AutoConfig.from_pretrained(tiny_model(folder, "qwen3_vl"), tie_word_embeddings=True)
    transformers.set_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def conversations(folder, count=60):
    rows = []
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        images = [f"images/{number}.jpg"] * (number % 3 > 0)
        for name in images:
            (folder / name).write_bytes(photo(64 + number, 64, seed=number))
        asked = {"role": "user", "content": "<image>" * len(images) + f"What is {number}?"}
        rows.append({"messages": [asked, {"role": "assistant", "content": f"It is {number**2}."}], "images": images})
    return write_jsonl(folder / "chats.jsonl", rows)


def train_here(source, output, model, *assignments):
    """The exit status of a run in this process."""
    flags = set_flags(f"model={model}", *SMALL, *assignments)
    return exit_status(["--source", str(source), "--output", str(output), *flags], "jori.cli.torchrun:app")


def losses(output):
    return [(row["step"], row["loss"], row["grad_norm"], row["tokens"]) for row in read_table(output, "steps")]
