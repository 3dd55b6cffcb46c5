"""SmolVLM-256M with and without unanswerable twins: python -m benchmarks.twins_real"""

import json
import random
import subprocess

from benchmarks.measuring import CHECKOUT, JORI, work_folder
from benchmarks.shapes import COLOURS, draw_pictures
from tests.helpers import write_jsonl
from tests.processes import set_flags

WORK = work_folder() / "twins-real"
OPTIONS_ONLY = ["methods.replace_image=0", "methods.remove_image=0", "methods.delete_option=0"]


def jori(flow: str, output: str, *flags: object) -> None:
    subprocess.run([JORI, "run", flow, "--output", output, *map(str, flags)], cwd=WORK, check=True)


def questions(name: str, count: int, seed: int) -> str:
    rng, rows = random.Random(seed), []
    if not (file := WORK / name / "questions.jsonl").exists():
        for picture in draw_pictures(file.parent, count, seed):
            options = rng.sample([*rng.sample([one for one in COLOURS if one != picture.colour], 2), picture.colour], 3)
            listed = "".join(f"\n{letter}. {option}" for letter, option in zip("ABC", options, strict=True))
            turns = {
                "user": f"<image>What colour are the circles?{listed}",
                "assistant": "ABC"[options.index(picture.colour)],
            }
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            rows.append({"id": picture.name, "messages": messages, "images": [picture.name]})
        write_jsonl(file, rows)
    return str(file)


if __name__ == "__main__":
    training, test = questions("training", 300, 1), questions("test", 40, 2)
    jori("multi-image", "out/twins", "--source", training, *set_flags("share=0.7", *OPTIONS_ONLY))
    jori("multi-image", "out/test", "--source", test, *set_flags("share=1", *OPTIONS_ONLY))
    settings = {"train.mixture": [{"source": training}], "train.model": "HuggingFaceTB/SmolVLM-256M-Instruct"}
    settings |= {"train.steps": 36, "train.max_length": 800, "train.packs_a_step": 1, "train.freeze": ["vision"]}
    settings |= {"train.images.max_pixels": 512 * 512, "train.optimiser.learning_rate": 5e-5, "train.held_out.share": 0}
    settings |= {"evaluate.benchmarks": [{"source": "out/test"}], "evaluate.max_tokens": 12, "seeds": []}
    own = [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()]
    jori("ablation", "out/ablation", "--config", CHECKOUT / "examples/ablations/twins.yaml", *set_flags(*own))
