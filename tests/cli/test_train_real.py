"""The real SmolVLM-256M, trained on what the curation flows made of real data."""

import json

import pytest
import transformers
from PIL import Image

from tests.helpers import read_table
from tests.processes import finish, start
from tests.recipe_outputs import curate_all


@pytest.mark.slow
def test_held_out_loss_falls_and_the_result_generates(shared, small_vlm, tmp_path):
    mixture = curate_all(shared / "data", tmp_path)
    settings = {"model": small_vlm, "mixture": mixture, "steps": 4, "max_length": 384, "packs_a_step": 2}
    settings |= {"freeze": ["vision"], "images.max_pixels": 512 * 512, "optimiser.learning_rate": 1e-4}
    (config := tmp_path / "train.yaml").write_text(json.dumps(settings | {"held_out": {"share": 0.2, "packs": 2}}))
    manifest = finish(start(mixture[0]["source"], tmp_path / "model", "--config", config, flow="train")[0])
    before, after = (row["held_out_loss"] for row in read_table(tmp_path / "model", "held_out"))
    assert after < before

    folder = tmp_path / "model/versions" / manifest["version"] / "model"
    processor = transformers.AutoProcessor.from_pretrained(folder)
    photo = Image.open(min((shared / "data/coco/val2017").iterdir()))
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[photo], return_tensors="pt")
    tokens = transformers.AutoModelForImageTextToText.from_pretrained(folder).generate(**inputs, max_new_tokens=8)
    assert any(map(str.isalpha, processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)))
