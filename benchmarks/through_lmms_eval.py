"""Runs the tasks that jori leaves to lmms-eval against a scripted server: python -m benchmarks.through_lmms_eval PYTHON

PYTHON is the interpreter of an environment that has lmms-eval. Each task keeps its own prompt and scorer, and gets two
made-up rows in place of its data on the Hub. The server gets one of each two right, so the scores are known.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from tests.helpers import write_jsonl
from tests.model_server import ModelServer

_FIND_TASKS = "import importlib.util as util; print(util.find_spec('lmms_eval').submodule_search_locations[0])"


def _page(folder: Path, text: str) -> dict[str, object]:
    image = Image.new("RGB", (384, 128), "white")
    ImageDraw.Draw(image).text((12, 40), text, "black", font_size=32)
    image.save(folder / "page.png")
    block = {"category_type": "text_block", "text": text, "anno_id": 0, "order": 1}
    truth = {"layout_dets": [block], "page_info": {"page_attribute": {"language": "english"}}}
    return {"image": base64.b64encode((folder / "page.png").read_bytes()).decode(), "answer": json.dumps(truth)}


def main(python: str) -> None:
    tasks = subprocess.run([python, "-c", _FIND_TASKS], check=True, capture_output=True, text=True).stdout.strip()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rules = {"punctuation:no_comma": "Name a fruit. Use no commas.", "startend:quotation": "Greet me in quotes."}
        rows = {
            "ifeval": [
                {"key": key, "prompt": prompt, "instruction_id_list": [rule], "kwargs": [{"keywords": None}]}
                for key, (rule, prompt) in enumerate(rules.items())
            ],
            "omnidocbench": [_page(folder, text) for text in ("Annual report", "1234567890123")],
        }
        for task, its_rows in rows.items():
            write_jsonl(folder / f"{task}.jsonl", its_rows)
            config = {"include": f"{tasks}/tasks/{task}/{task}.yaml", "task": f"local_{task}", "dataset_path": "json"}
            config["dataset_kwargs"] = {"data_files": {"train": f"{folder}/{task}.jsonl"}}
            (folder / f"{task}.yaml").write_text(json.dumps(config))
        (folder / "tokenizers/punkt").mkdir(parents=True)  # or IFEval downloads it, though these rows need none
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": f"{folder}/cache", "NLTK_DATA": name}
        command = [python, "-m", "lmms_eval", "--model", "openai", "--include_path", name]
        command += ["--tasks", ",".join(f"local_{task}" for task in rows), "--output_path", f"{folder}/results"]
        with ModelServer(lambda call: "Annual report" if call.urls else "An apple") as server:
            command += ["--model_args", f"model=small,base_url={server.url},api_key=none,timeout=900"]
            subprocess.run(command, check=True, env=os.environ | offline)
        (results,) = folder.glob("results/**/*_results.json")  # lmms-eval exits with 0 after an error too
        scores = json.loads(results.read_text())["results"]
    assert scores["local_ifeval"]["inst_level_loose_acc,none"] == 0.5
    assert scores["local_omnidocbench"]["omnidocbench_text_edit_en,none"] == 0.5


if __name__ == "__main__":
    main(sys.argv[1])
