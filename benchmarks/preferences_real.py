"""DPO and GRPO on SmolVLM-256M, learning to count discs: python -m benchmarks.preferences_real [dpo] [grpo]"""

import random
import shutil
import sys

from benchmarks.measuring import JORI, timed, work_folder
from benchmarks.shapes import draw_pictures
from jori.schemas.models import EMBEDDED_MODEL
from tests.helpers import read_table, write_jsonl
from tests.processes import set_flags

WORK = work_folder() / "preferences-real"
SHARED = [f"model={EMBEDDED_MODEL}", "freeze=vision", "images.max_pixels=262144", "optimiser.learning_rate=2e-5"]
SHARED += ["packs_a_step=1", "max_length=1400", "steps=12", "held_out.every=4", "held_out.share=0.2"]
OWN = {
    "dpo": ["held_out.packs=3"],
    "grpo": ["held_out.packs=2", "grpo.problems=4", "grpo.samples=6", "grpo.max_tokens=12"],
}

if __name__ == "__main__":
    shutil.rmtree(WORK, ignore_errors=True)
    rng, rows = random.Random(0), []
    for picture in draw_pictures(WORK / "data", 300, 0):
        wrong = rng.choice([count for count in range(1, 5) if count != picture.count])
        asked = {"prompt": "How many circles are there?", "images": [picture.name], "answer": picture.count}
        rows.append(asked | {"chosen": f"{picture.count}.", "rejected": f"{wrong}."})
    source = write_jsonl(WORK / "data/discs.jsonl", rows)
    for method in sys.argv[1:] or OWN:
        flags = set_flags(f"method={method}", *SHARED, *OWN[method])
        timed(JORI, "run", "train", "--source", source, "--output", WORK / method, *flags)
        figure = "margin" if method == "dpo" else "reward"
        print(method, figure, [round(row[figure], 3) for row in read_table(WORK / method, "steps")])
        for name in (f"held_out_{figure}", "held_out_accuracy"):
            print(name, {row["step"]: round(row[name], 3) for row in read_table(WORK / method, "held_out")}, flush=True)
