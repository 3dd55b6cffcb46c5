"""Planning samples in training: their places, and the split."""

import pytest

from jori.tasks.training.data.lanes import held_out_packs
from tests.gui_runs import run_gui, screenshot
from tests.helpers import write_jsonl
from tests.tasks.export.test_gui_export import export
from tests.tasks.training.data_inputs import encoder_of, plan_of, text_of


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """Twenty of three steps, each on a screenshot of its own."""
    folder = tmp_path_factory.mktemp("episodes")
    images = [str(screenshot(folder / f"in/{number}.png", (64, 64), number).name) for number in range(60)]
    steps = [{"image": image, "point": [0.25, 0.5]} for image in images]
    rows = [{"id": f"e{n}", "goal": f"Task {n}.", "steps": steps[3 * n : 3 * n + 3]} for n in range(20)]
    run_gui(write_jsonl(folder / "in/rows.jsonl", rows), folder / "out", None, "cross_check.enabled=false")
    export(folder / "out", "ms-swift", "qwen3-vl", table="planning")
    return folder


@pytest.mark.parametrize("entry", [("out", "kept"), ("out", "planning"), ("to/data", None)])
def test_an_episode_is_held_out_whole_with_its_history_in_the_models_convention(episodes, entry):
    source = {"source": str(episodes / entry[0])} | (
        {"table": entry[1]} if entry[1] else {"image_root": str(episodes / "to")}
    )
    plan = plan_of(mixture=[source], max_length=1024, held_out={"share": 0.4, "packs": 99})
    encoder = encoder_of("qwen3_vl")
    texts = [text_of(sample, "qwen3_vl") for pack in held_out_packs(plan, 0, encoder) for sample in pack]
    counts = [sum(f"Task {n}." in text for text in texts) for n in range(20)]
    assert set(counts) == {0, 3}
    assert sum('2. click({"point_2d": [250, 500]})' in text for text in texts) == counts.count(3)
