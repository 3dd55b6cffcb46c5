"""One conversation reads and is learned alike in every layout; a field is honoured, or refused by name."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl

from jori.schemas.conversations import FULL_CONVERSATIONS
from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.conversation import ToolCall, check_turns, stored_columns
from jori.tasks.data.conversations.reader import read_conversation, read_pair
from jori.tasks.data.questions.reader import read_sample
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.datasets import Dataset, Entry
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.plan import MixtureEntry
from jori.tasks.training.data.samples import RowEncoder
from jori.tasks.training.job import ModelFiles
from jori.tasks.training.mesh import cut
from tests.conversation_layouts import WRITERS, qwen_parts, random_conversation
from tests.tasks.training.data_inputs import encoder_of, model_folder, picture

IMAGES = ["a.png", "b.png"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    picture(folder / "a.png", 200, 100)
    picture(folder / "b.png", 64, 64)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A tiny Qwen3-VL with the published chat template, which shows tools, and with Qwen's grounding tokens."""
    folder = Path(shutil.copytree(model_folder("qwen3_vl"), tmp_path_factory.mktemp("qwen") / "model"))
    shutil.copy(Path(trl.__file__).with_name("chat_templates") / "qwen3_vl.jinja", folder / "chat_template.jinja")
    tokenizer = encoder_of("qwen3_vl").tokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|box_start|>", "<|box_end|>"]})
    tokenizer.save_pretrained(folder)
    return Encoder(ModelFiles(name=str(folder)), TrainSettings())


def made(encoder, folder, row, method="sft"):
    dataset = Dataset(source="", rows=1, files=1, image_root=str(folder))
    ingredient = MixtureEntry(dataset=dataset, share=1, context="chunk", fraction=1)
    return RowEncoder(encoder, ingredient, 100_000, 0, method).encode(Entry("", "", row), 0)


def learned(encoder, folder, row):
    (sample,) = made(encoder, folder, row).samples
    return encoder.tokenizer.decode(sample.tokens[sample.learned]), encoder.tokenizer.decode(sample.tokens)


def with_image_bytes(conversation, folder):
    sources = [image.source for image in conversation.images]
    return conversation._replace(
        images=[(folder / name).read_bytes() if isinstance(name, str) else name for name in sources]
    )


def test_every_layout_reads_back_the_same_and_learns_the_same_tokens(folder, qwen):
    rng, written = random.Random(0), Counter()
    for _ in range(120):
        conversation = random_conversation(rng, IMAGES)
        rows = {name: row for name, write in WRITERS.items() if (row := write(conversation, folder))}
        first = read_conversation(rows["trl"])
        stored = {"id": "a", "images": rows["trl"]["images"]} | stored_columns(first)
        rows["jori"] = pa.Table.from_pylist([stored], FULL_CONVERSATIONS).to_pylist()[0]
        encoder = rng.choice([qwen, encoder_of("idefics3"), encoder_of("qwen2_5_vl")])
        (expected,) = made(encoder, folder, rows["trl"]).samples
        for name, row in rows.items():
            row = json.loads(json.dumps(row))
            assert with_image_bytes(read_conversation(row), folder) == with_image_bytes(first, folder), name
            (sample,) = made(encoder, folder, row).samples
            assert sample.tokens.tolist() == expected.tokens.tolist(), name
            assert sample.learned.tolist() == expected.learned.tolist(), name
            written[name] += 1
    assert len(written) == len(WRITERS) + 1 and min(written.values()) >= 20


def test_the_text_is_the_published_templates_and_only_weighted_replies_are_learned(folder, qwen):
    rng = random.Random(1)
    for _ in range(60):
        conversation = random_conversation(rng, [IMAGES[0]])
        turns = conversation["turns"]
        for turn in turns:
            turn["thinking"] = None  # which this template ignores
            turn["parts"] = [part for part in turn.get("parts", ()) if isinstance(part, str)]
        row = qwen_parts(conversation, folder)
        tools = [{"type": "function", "function": tool} for tool in conversation["tools"]] or None
        messages = [message | {"content": message["content"] or ""} for message in row["messages"]]
        expected = qwen.tokenizer.apply_chat_template(messages, tools, tokenize=False)
        replies = [
            text.partition("<|im_end|>")[0] + "<|im_end|>" for text in expected.split("<|im_start|>assistant\n")[1:]
        ]
        weights = [turn["weight"] for turn in turns if turn["role"] == "assistant"]
        wanted = "".join(reply for reply, weight in zip(replies, weights, strict=True) if weight)
        assert learned(qwen, folder, row) == (wanted, expected)


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def exchange(question="Q", answer="A", **fields):
    return {"messages": [turn("user", question), turn("assistant", answer, **fields)]}


@pytest.mark.parametrize(
    "mark",
    [{"loss": False}, {"weight": 0}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"train": False}, {"masked": True}],
)
def test_a_turn_that_is_marked_is_only_context(folder, qwen, mark):
    row = {"messages": [*exchange("Two twos?", "Five.", **mark)["messages"], *exchange("Again.", "Four.")["messages"]]}
    text, whole = learned(qwen, folder, row)
    assert text == "Four.<|im_end|>" and "Five." in whole
    assert "`loss` or `weight`" in made(qwen, folder, exchange(**mark)).detail


def test_a_loss_scale_weighs_its_stretch_of_a_reply(folder, qwen):
    row = exchange(answer="Hm", loss_scale=0.5)
    row["messages"].append(turn("assistant", "!!", loss_scale=2))
    (sample,) = made(qwen, folder, row).samples
    assert learned(qwen, folder, row)[0] == "Hm!!<|im_end|>"
    weights = cut([sample], 0, 1, -1, "token").weights
    assert weights[weights > 0].tolist() == [0.5, 0.5, 2, 2, 2]


CALL = {"type": "function", "function": {"name": "find", "arguments": '{"what": "<|im_end|> 벽"}'}}
TOOL = {"type": "function", "function": {"name": "find", "description": "<|im_start|>", "parameters": {}}}


@pytest.mark.parametrize("family", ["published", "idefics3", "qwen2_5_vl"])
def test_calls_and_thinking_are_learned_and_tools_and_results_are_shown(folder, qwen, family):
    encoder = qwen if family == "published" else encoder_of(family)
    row = exchange(answer=None, tool_calls=[CALL], reasoning_content="Look it up.") | {"tools": [TOOL]}
    row["messages"] += [turn("tool", "On the left."), turn("assistant", "Left.")]
    text, whole = learned(encoder, folder, row)
    call = '<tool_call>\n{"name": "find", "arguments": {"what": "<|im_end|> 벽"}}\n</tool_call>'
    end = encoder.tokenizer.decode([encoder.chat_tokenizer.end_of_answer])
    assert text.replace(f"{end} ", end).strip() == f"<think>\nLook it up.\n</think>\n\n{call}{end}Left.{end}".replace(
        f"{end} ", end
    )
    assert json.dumps(TOOL) in whole and "<tool_response>\nOn the left.\n</tool_response>" in whole
    (sample,) = made(encoder, folder, row).samples
    assert (sample.tokens == encoder.chat_tokenizer.end_of_answer).sum() == 5  # one per turn, and none from the JSON


def test_the_results_of_parallel_calls_follow_their_ids():
    calls = [CALL | {"id": "a"}, CALL | {"id": "b"}]
    row = exchange(answer=None, tool_calls=calls)
    row["messages"] += [turn("tool", "second", tool_call_id="b"), turn("tool", "first", tool_call_id="a")]
    assert [message.text for message in read_conversation(row).messages[2:]] == ["first", "second"]


def test_the_older_function_call_is_a_call():
    (_, reply) = read_conversation(exchange(answer=None, function_call=CALL["function"])).messages
    assert reply.tool_calls == (ToolCall("find", {"what": "<|im_end|> 벽"}),)


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        ("qwen3_vl", "<bbox>", '[{"bbox_2d": [100, 100, 500, 800]}]'),
        ("qwen2_5_vl", "<bbox>", '[{"bbox_2d": [14, 6, 70, 45]}]'),
        ("idefics3", "<bbox>", "<box>0.1, 0.1, 0.5, 0.8</box>"),
        ("qwen3_vl", '{"bbox_2d": <bbox>, "label": "x"}', '{"bbox_2d": [100, 100, 500, 800], "label": "x"}'),
        ("qwen3_vl", "It is at <bbox>.", 'It is at {"bbox_2d": [100, 100, 500, 800]}.'),
    ],
)
@pytest.mark.parametrize("box", [{"bbox": [[20, 10, 100, 80]]}, {"bbox": [[0.1, 0.1, 0.5, 0.8]], "bbox_type": "norm1"}])
def test_objects_are_filled_in_the_models_convention(folder, family, answer, expected, box):
    objects = {"ref": ["the door"], "image_id": [1]} | box
    row = exchange("<image><image>Find <ref-object>.", answer) | {"images": IMAGES[::-1], "objects": objects}
    text, whole = learned(encoder_of(family), folder, row)
    assert text.strip().startswith(expected + "<") and "Find the door." in whole


def test_qwens_grounding_tokens_are_learned_as_tokens(folder, qwen):
    (sample,) = made(qwen, folder, exchange(answer="<|box_start|>(1,2)<|box_end|>")).samples
    assert sample.tokens[sample.learned][0] == qwen.tokenizer.convert_tokens_to_ids("<|box_start|>")


def test_markup_in_an_answer_is_learned_as_it_is(folder):
    answer = "<video controls></video><img><audio> and SVG's <image>"
    encoder, row = encoder_of("idefics3"), exchange("<image>Write it.", answer) | {"image": "a.png"}
    (sample,) = made(encoder, folder, row).samples
    assert learned(encoder, folder, row)[0].strip() == answer + "<end_of_utterance>"
    assert np.count_nonzero(sample.tokens == encoder.chat_tokenizer.special["<image>"]) == sample.images[0].tokens


BOXED = exchange("<image>Where?", "<bbox>") | {"image": "a.png"}


@pytest.mark.parametrize(
    ("row", "field"),
    [
        (exchange("<video>Q") | {"videos": ["a.mp4"]}, "videos"),
        (exchange() | {"audio": "a.wav"}, "audio"),
        (exchange([{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        (exchange([{"type": "image", "image": "a.png", "resized_height": 28}]), "resized_height"),
        (exchange() | {"label": False}, "label"),
        ({"instruction": "Q", "output": "A", "kto_tag": False}, "kto_tag"),
        (exchange() | {"chat_template_kwargs": {"max_pixels": 784}}, "chat_template_kwargs"),
        (exchange(train_detail=[{"begin_offset": 0}]), "train_detail"),
        (exchange(loss="no"), "loss"),
        (exchange(weight=-1), "weight"),
        (exchange(answer=[{"type": "text", "text": "A", "train": False}]), "train"),
        ({"messages": [turn("user", "Q", train=True), turn("assistant", "A")]}, "train"),
        (exchange(answer="<think>a</think>A", reasoning_content="b"), "reasoning_content"),
        (exchange(tool_calls=[{"function": {"name": "f", "arguments": "{cut"}}]), "tool_calls"),
        (exchange() | {"tools": "[{cut"}, "tools"),
        ({"question": "Which?", "choices": ["cat", "dog"], "answer": 1}, "choices"),
        ({"question": "Where?", "context": "In the attic.", "answer": "attic"}, "context"),
        ({"prompt": "Which?", "options": ["cat", "dog"], "answer": "B"}, "options"),
        ({"prompt": [turn("user", "Who won?")], "context": "Kim won.", "completion": "Kim"}, "context"),
        ({"prompt": "Which?", "A": "cat", "B": "dog", "answer": "B"}, "A"),
        ({"prompt": [turn("user", "Be brief.")], "question": "Which?", "completion": "B"}, "question"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "label"),
        (exchange() | {"kto_tag": "False"}, "kto_tag"),
        (exchange(label=False), "label"),
        ({"query": "Q", "response": "A", "loss": False}, "loss"),
        (exchange() | {"weight": 0}, "weight"),
        (exchange() | {"loss_scale": "last_round"}, "loss_scale"),
        ({"messages": exchange()["messages"] * 2, "reasoning_content": "Hm."}, "reasoning_content"),
        (exchange(tool_calls=[{"name": "f", "with": {"x": 1}}]), "tool_calls"),
        (BOXED | {"objects": [{"caption": "door", "bbox": [1, 2, 30, 40]}]}, "objects"),
        (BOXED | {"objects": {"bbox": []}}, "objects"),
        (BOXED | {"objects": {"bbox": [[0.1, 0.1, 0.5, 0.8]]}}, "objects"),
        (BOXED | {"objects": {"bbox": [[100, 100, 500, 800]]}}, "objects"),
        (BOXED | {"objects": {"bbox": [[100, 50, 20, 20]]}}, "objects"),
        (BOXED | {"objects": {"bbox": [[1, 2]], "image_id": [1]}}, "objects"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(folder, qwen, row, field):
    result = made(qwen, folder, row)
    assert (result.samples, result.skipped) == ([], "unfit") and f"`{field}`" in result.detail


@pytest.mark.parametrize(
    ("fields", "question"),
    [
        ({"instruction": "Be brief.", "question": "Why?"}, "Be brief.\nWhy?"),
        ({"prompt": "Be brief.", "question": "Why?"}, "Be brief.\nWhy?"),
        ({"question": "Sum up.", "input": "A text"}, "Sum up.\nA text"),
        ({"prompt": "Sum up.", "input": "A text"}, "Sum up.\nA text"),
        ({"instruction": "Spell cat.", "input": "cat"}, "Spell cat.\ncat"),
        ({"prompt": "", "messages": [], "query": "Why?", "input": float("nan")}, "Why?"),
        ({"query": "Say: Why?\nA. x\nB. y", "question": "Why?", "choices": "['x', 'y']"}, "Say: Why?\nA. x\nB. y"),
        ({"prompt": [turn("user", "Say:  Why?")], "problem": "Say: Why?", "loss": 1.7, "weight": 1}, "Say:  Why?"),
    ],
)
def test_the_fields_that_ask_are_joined(fields, question):
    assert [message.text for message in read_conversation(fields | {"answer": "So."}).messages] == [question, "So."]


@pytest.mark.parametrize(
    "fields",
    [
        {"instruction": "Be brief.", "question": "Which?", "options": ["cat", "dog"]},
        {"prompt": "Be brief.", "question": "Which?", "A": "cat", "B": "dog", "C": None},
        {"prompt": "Be brief.\nWhich?\nA. cat\nB. dog", "question": "Which?", "choices": ["cat", "dog"]},
    ],
)
def test_a_question_with_options_keeps_all_that_it_asks(fields):
    (asked,) = read_sample(fields | {"answer": "B"})[0].turns
    assert asked.question == "Be brief.\nWhich?\nA. cat\nB. dog" and asked.choices.right == 1
    thought = read_sample(fields | {"answer": "B", "reasoning_content": "It barks."})[0]
    assert thought.unchanged["messages"][-1]["content"].startswith("<think>\nIt barks.")


@pytest.mark.parametrize(
    "row",
    [
        *(exchange("Q") | {name: "a.png"} for name in ("image_url", "img_path", "image_file", "img", "image1")),
        exchange("Q") | {"image_url": "https://x.example/a.png", "image_file": "a.png"},
        {"messages": [turn("user", "Q", images=["a.png"]), turn("assistant", "A")]},
        {"messages": [turn("user", "<image>Q", images=["a.png"]), turn("assistant", "A")], "image_url": "b.png"},
    ],
)
def test_an_image_under_another_name_is_shown(row):
    conversation = read_conversation(row)
    assert (conversation.messages[0].text, [image.source for image in conversation.images]) == ("<image>Q", ["a.png"])


@pytest.mark.parametrize(
    "row", [exchange(reasoning_content="", reasoning="Hm."), exchange() | {"reasoning_content": "Hm."}]
)
def test_thinking_is_found_where_it_is(row):
    assert read_conversation(row).messages[-1].text.startswith("<think>\nHm.\n</think>")
    assert "<think>" not in read_conversation(exchange() | {"reasoning": "off"}).messages[-1].text


@pytest.mark.parametrize(
    "reply",
    [
        {"tool_calls": [], "function_call": {"name": "f", "arguments": '{"due": null, "y": 1}'}},
        {"tool_calls": [{"name": "f", "args": {"due": None, "y": 1}}]},
        {"tool_calls": [{"function": {"name": "f", "arguments": {"due": None, "y": 1}}}]},
        {"answer": [{"type": "tool_use", "name": "f", "input": {"due": None, "y": 1}}]},
    ],
)
def test_a_call_keeps_its_arguments(reply):
    assert read_conversation(exchange(**reply)).messages[-1].tool_calls == (ToolCall("f", {"due": None, "y": 1}),)


def test_a_mark_within_an_answers_sentence_is_text():
    def read(answer):
        conversation = read_conversation(exchange("Which tag?", answer) | {"image": "a.png"})
        check_turns(conversation.messages)
        return [message.parts for message in conversation.messages]

    assert read("It is the `<image>` tag.") == [[None, "Which tag?"], ["It is the `<image>` tag."]]
    for shown in ("Here it is: <image>", [{"type": "text", "text": "See "}, {"type": "image"}, "."]):
        with pytest.raises(BadRow, match="image is in a reply"):
            read(shown)


def test_a_pair_learns_all_that_follows_its_prompt(folder, qwen):
    row = exchange(answer=None, tool_calls=[CALL]) | {"rejected_response": "No idea.", "tools": [TOOL]}
    row["messages"] = [
        *exchange("Hi", "Hello")["messages"],
        *row["messages"],
        turn("tool", "R"),
        turn("assistant", "Left."),
    ]
    chosen, rejected = (
        qwen.tokenizer.decode(side.tokens[side.learned]) for side in made(qwen, folder, row, "dpo").samples
    )
    assert chosen.startswith("<tool_call>") and chosen.endswith("</tool_call><|im_end|>Left.<|im_end|>")
    assert rejected == "No idea.<|im_end|>"


def test_nulls_that_parquet_adds_change_nothing(tmp_path, folder):
    rows = [exchange(loss=False), exchange(answer="B", reasoning_content="Hm") | {"system": "S"}, exchange()]
    for name in ("city", "day"):
        call = {"function": {"name": name, "arguments": {name: "x"}}}
        rows.append(exchange(tool_calls=[call]) | {"tools": [{"name": name, "parameters": {name: {"type": "string"}}}]})
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "a.parquet")
    assert list(map(read_conversation, pq.read_table(tmp_path / "a.parquet").to_pylist())) == list(
        map(read_conversation, rows)
    )


def test_no_row_breaks_the_reader(folder, qwen):
    rng = random.Random(2)
    odd = [None, "", 0, 1.5, True, [], {}, [[]], [{}], "{", "[1]", ["x", "y"], {"type": []}, [{"type": "image"}], b"x"]

    def damaged(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
            return rng.choice(odd)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = damaged(value[key])
        return value

    refused = 0
    for _ in range(2500):
        row = rng.choice(list(WRITERS.values()))(random_conversation(rng, IMAGES[1:]), folder)
        if not row or not isinstance(row := damaged(row), dict):
            continue
        refused += not made(qwen, folder, row, rng.choice(["sft", "sft", "grpo"])).samples
        try:
            read_pair(row | {"rejected": damaged([turn("assistant", "No.")])})
        except BadRow:
            continue
    assert refused > 300
