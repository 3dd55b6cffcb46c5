"""SmolVLM-256M on four flows' outputs, unbroken and killed: python -m benchmarks.train_real"""

import json
import shutil
import signal

from benchmarks.measuring import SHARED, work_folder
from jori.schemas.models import EMBEDDED_MODEL
from tests.helpers import read_table
from tests.processes import finish, start
from tests.recipe_outputs import curate_all

WORK = work_folder() / "train-real"

if __name__ == "__main__":
    shutil.rmtree(WORK, ignore_errors=True)
    mixture = curate_all(SHARED / "data", WORK)
    settings = {"model": EMBEDDED_MODEL, "mixture": mixture, "steps": 8, "max_length": 384, "packs_a_step": 2}
    settings |= {"freeze": ["vision"], "images.max_pixels": 512 * 512, "optimiser.learning_rate": 1e-4}
    settings |= {"held_out.share": 0.2, "held_out.packs": 4, "checkpoints.every": 4}
    (config := WORK / "train.yaml").write_text(json.dumps(settings))

    def run(name: str):
        return start(mixture[0]["source"], WORK / name, "--config", config, flow="train")[0]

    finish(run("unbroken"))
    killed = run("killed")
    next(line for line in killed.stderr if line.startswith("Step 5 "))
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    finish(run("killed"))
    for name in ("unbroken", "killed"):
        print(name, [row["loss"] for row in read_table(WORK / name, "steps")])
        print("held out", [row["held_out_loss"] for row in read_table(WORK / name, "held_out")], flush=True)
