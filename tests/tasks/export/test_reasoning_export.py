"""Exporting traces, preference pairs and problems for the trainers."""

import contextlib
import io
import json
import subprocess
import sys
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from PIL import Image

from jori.infra.errors import UserError
from jori.schemas.conversations import CONVERSATIONS
from jori.schemas.tables import DOCUMENTS
from jori.tasks.recipes.gui.tables import GUI_KEPT
from jori.tasks.recipes.reasoning.tables import PREFERENCES, PROBLEMS, TRACES
from tests.tasks.export.test_export import blocks, conversation, datasets, export, read_jsonl, sizes, version  # noqa: F401

ASKED, GOOD, BAD = "Which?\n(A) red\n(B) blue", "<think>Sky.</think><answer>B</answer>", "<answer>A</answer> <image>"
HARMLESS = "<answer>A</answer> < image>"


def reply(content):
    return {"role": "assistant", "content": content}


def problem(*replies, **columns):
    own = {"options": ["red", "blue"], "answer": "B"}
    return conversation("p#q1", f"<image>{ASKED}", *replies, images=["a.jpg"], **own, **columns)


TABLES = {
    "sft": (TRACES, [problem(GOOD)]),
    "dpo": (PREFERENCES, [problem(chosen=[reply(GOOD)], rejected=[reply(BAD)])]),
    "grpo": (PROBLEMS, [problem(rollouts=8)]),
}


@pytest.fixture
def exported(tmp_path):
    def make(format, schema, rows):
        export(version(tmp_path / "out", schema, rows), format, tmp_path / "to")
        return tmp_path / "to"

    return make


def card(folder):
    return (folder / "README.md").read_text()


def trainer_of_card(folder, monkeypatch):
    """What the card's code would train with."""
    import trl

    given = {}

    def trainer(name):
        return lambda model, **arguments: SimpleNamespace(train=lambda: given.update(arguments, name=name))

    stand_in = {f"{name}Trainer": trainer(name) for name in ("SFT", "DPO", "GRPO")}
    stand_in |= {f"{name}Config": lambda folder, **own: own for name in ("SFT", "DPO", "GRPO")}
    with contextlib.chdir(folder), monkeypatch.context() as patch:
        patch.setitem(sys.modules, "trl", SimpleNamespace(**stand_in))
        patch.syspath_prepend(folder)
        exec(card(folder).split("```")[1], {})
    assert set(given["args"]) <= set(getattr(trl, f"{given['name']}Config").__dataclass_fields__)
    return SimpleNamespace(**given)


@pytest.fixture
def processor(small_vlm):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(small_vlm, do_image_splitting=False)


def learnt(processor, batch, mask):
    return [processor.decode(ids[own]).strip() for ids, own in zip(batch["input_ids"], mask, strict=True)]


@pytest.mark.usefixtures("datasets")
def test_trl_learns_each_reply_and_nothing_else(exported, processor, monkeypatch):
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    talk = conversation("two", "See <image> here", "One.", "And <image>?", "Two.", images=["a.jpg", "b.png"])
    trainer = trainer_of_card(exported("trl", TRACES, [problem(GOOD), talk]), monkeypatch)
    rows = list(trainer.train_dataset)
    assert trainer.name == "SFT"
    assert [sizes(row["images"]) for row in rows] == [[(40, 30)], [(40, 30)], [(40, 30), (50, 30)]]
    assert [part["text"] for part in rows[1]["prompt"][0]["content"]] == ["See ", None, " here"]
    batch = DataCollatorForVisionLanguageModeling(processor, completion_only_loss=True)(rows)
    assert learnt(processor, batch, batch["labels"] != -100) == [
        f"{text}<end_of_utterance>" for text in (GOOD, "One.", "Two.")
    ]
    assert batch["pixel_values"].shape[:2] == (3, 2)


@pytest.mark.usefixtures("datasets")
def test_trl_compares_the_two_replies(exported, processor, monkeypatch):
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    trainer = trainer_of_card(exported("trl", *TABLES["dpo"]), monkeypatch)
    batch = DataCollatorForVisionPreference(processor)(list(trainer.train_dataset))
    assert trainer.name == "DPO" and len(batch["pixel_values"]) == 2
    assert learnt(processor, batch, batch["completion_mask"] == 1) == [
        f"{text}<end_of_utterance>" for text in (GOOD, HARMLESS)
    ]


@pytest.mark.usefixtures("datasets")
def test_trl_prompts_and_rewards(exported, processor, monkeypatch):
    from trl.data_utils import prepare_multimodal_messages

    trainer = trainer_of_card(exported("trl", *TABLES["grpo"]), monkeypatch)
    (row,) = trainer.train_dataset
    prompt = processor.apply_chat_template(prepare_multimodal_messages(row["prompt"], row["images"]))
    assert trainer.name == "GRPO" and f"<image>{ASKED}" in prompt and not {"messages", "completion"} & set(row)
    completions = [[reply(text)] for text in (GOOD, BAD, "blue", "<think>B")]
    columns = {name: [value] * 4 for name, value in row.items()}
    assert trainer.reward_funcs(completions=completions, **columns) == [1, 0, 1, 0]


def test_verl_sft(exported):
    (row,) = pq.read_table(exported("verl", *TABLES["sft"]) / "data").to_pylist()
    assert row["messages"] == problem(GOOD)["messages"]
    assert Image.open(io.BytesIO(row["images"][0]["bytes"])).size == (40, 30)


def test_verl_prompts_are_rewarded_without_jori(exported, datasets):  # noqa: F811
    folder = exported("verl", *TABLES["grpo"])
    (row,) = datasets.load_dataset("parquet", data_files=str(next(folder.glob("data/*"))))["train"]
    assert row["prompt"] == problem()["messages"] and sizes(row["images"]) == [(40, 30)]
    given = {"ground_truth": row["reward_model"]["ground_truth"], "extra_info": row["extra_info"], "data_source": ""}
    code = f"from choice_reward import *; print([compute_score(solution_str=s, **{given}) for s in {[GOOD, BAD]}])"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=folder, text=True) == "[1.0, 0.0]\n"
    assert not (exported("verl", *TABLES["sft"]) / "choice_reward.py").exists()


def test_llama_factory_ranks(exported):
    folder = exported("llama-factory", *TABLES["dpo"])
    (row,), entry = read_jsonl(folder), json.loads((folder / "dataset_info.json").read_text())["jori"]
    assert (row["messages"], row["chosen"], row["rejected"]) == (problem()["messages"], reply(GOOD), reply(HARMLESS))
    assert entry["ranking"] and set(entry["columns"]) == {"messages", "images", "chosen", "rejected"}
    assert "--stage dpo" in card(folder)


def test_ms_swift_pairs_and_problems(exported, datasets):  # noqa: F811
    (row,) = datasets.load_dataset(str(folder := exported("ms-swift", *TABLES["dpo"])))["train"]
    assert (row["messages"], row["rejected_response"]) == (problem(GOOD)["messages"], HARMLESS)
    assert "chosen" not in row and "--rlhf_type dpo" in card(folder)
    (row,) = datasets.load_dataset(str(exported("ms-swift", *TABLES["grpo"])))["train"]
    assert (row["messages"], row["solution"]) == (problem()["messages"], "B")
    assert "--rlhf_type grpo" in card(folder) and (folder / "choice_reward.py").exists()
    assert "not for SFT" in card(exported("jsonl", *TABLES["grpo"]))


@pytest.mark.parametrize("format", ["llama-factory", "ms-swift", "trl", "verl"])
def test_a_prompt_alone_is_no_sft_row(exported, format):
    with pytest.raises(UserError, match="do not end in a reply"):
        exported(format, CONVERSATIONS, [problem()])


@pytest.mark.parametrize(
    ("format", "table", "message"),
    [
        ("verl", TABLES["dpo"], "for DPO, which verl does not have.*trl"),
        ("llama-factory", TABLES["grpo"], "for GRPO, which llama-factory does not have.*verl"),
        ("trl", (DOCUMENTS, [blocks("1", "text")]), "only conversations"),
        ("trl", (GUI_KEPT, [problem(GOOD)]), "needs --coordinates"),
        ("verl", (GUI_KEPT, [problem(GOOD)]), "needs --coordinates"),
        ("trl", (TRACES, [conversation("1", "Draw.", "<image>", images=["a.jpg"])]), "outside the user's turns"),
        ("trl", (PREFERENCES, [problem(chosen=[reply(GOOD)])]), "one rejected reply"),
        ("trl", (PROBLEMS, [problem(GOOD)]), "does not end in a user's turn"),
    ],
)
def test_what_a_trainer_cannot_use_is_refused(exported, format, table, message):
    with pytest.raises(UserError, match=message):
        exported(format, *table)
