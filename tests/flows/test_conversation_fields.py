"""What a user's conversation says must survive the flows that read it, and every export that can express it."""

import base64
import json
import os
import random
import shlex
import subprocess

import pytest

from jori.infra.errors import UserError
from jori.tasks.data.conversations.conversation import Message
from jori.tasks.data.conversations.reader import read_conversation
from jori.tasks.export.trainers import whole_turns
from jori.tasks.training.data.datasets import all_rows, list_users_files
from tests.conversation_layouts import WRITERS, random_conversation
from tests.gui_runs import run_gui, screenshot
from tests.helpers import TEXT_ONLY, article, curate, document, photo, write_jsonl
from tests.multi_image_runs import run_twins
from tests.tasks.export.test_export import export


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def exported_rows(output, format, to):
    result = export(output, format, to)
    return [row for _, row in all_rows(list_users_files(f"{to}/data", "-").files)], " ".join(result.warnings)


def said(row):
    conversation = read_conversation(row)
    return conversation.messages, list(conversation.tools), conversation.objects, len(conversation.images)


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    """Random conversations in mixed layouts, by id, and the OUTPUT that multi-image makes of them."""
    folder, rng, rows = tmp_path_factory.mktemp("mixed"), random.Random(0), {}
    (source := folder / "source").mkdir()
    (source / "a.png").write_bytes(photo(40, 30, "PNG"))
    while len(rows) < 80:
        if row := rng.choice(list(WRITERS.values()))(random_conversation(rng, ["a.png"]), source):
            rows[f"r{len(rows)}"] = row
    messages = [turn("user", "<image>Find <ref-object>."), turn("assistant", "<bbox>")]
    rows["boxes"] = {"messages": messages, "images": ["a.png"], "objects": {"ref": ["it"], "bbox": [[1, 2, 30, 20]]}}
    rows["scaled"] = {"messages": [turn("user", "Q"), turn("assistant", "a", loss_scale=0.5), turn("assistant", "b")]}
    write_jsonl(source / "rows.jsonl", [row | {"id": id} for id, row in rows.items()])
    result = run_twins(source, folder / "out", "share=0")
    assert {row["id"]: said(row) for row in result.kept} == {id: said(row) for id, row in rows.items()}
    return rows, folder / "out"


@pytest.mark.parametrize("format", ["jsonl", "huggingface", "ms-swift"])
def test_formats_that_can_express_everything_read_back_the_same(curated, tmp_path, format):
    rows, output = curated
    found, warnings = exported_rows(output, format, tmp_path / "to")
    assert not warnings and {row["id"]: said(row) for row in found} == {id: said(row) for id, row in rows.items()}


def escaped(messages):
    def text(part):
        return part and part.replace("<audio>", "< audio>")

    return [
        message._replace(
            parts=list(map(text, message.parts)),
            tool_calls=tuple(
                call._replace(arguments={"city": text(call.arguments["city"])}) for call in message.tool_calls
            ),
        )
        for message in messages
    ]


@pytest.mark.parametrize(
    ("format", "lacking"), [("llama-factory", {"weight", "objects"}), ("verl", {"weight", "objects", "tools"})]
)
def test_a_row_that_a_trainer_would_learn_wrongly_is_left_out_by_its_field(curated, tmp_path, format, lacking):
    rows, output = curated
    found, warnings = exported_rows(output, format, tmp_path / "to")
    conversations = {id: read_conversation(row) for id, row in rows.items()}
    assert {row["id"] for row in found} == {
        id for id, read in conversations.items() if lacking.isdisjoint(read.special_fields)
    }
    assert all(f"`{field}`" in warnings for field in lacking)
    for row in found:
        replies = [
            [turn for turn in read.messages if turn.role != "tool"]
            for read in (read_conversation(row), conversations[row["id"]])
        ]
        assert replies[0] == escaped(replies[1])


def test_trl_gets_a_row_per_learned_reply(curated, tmp_path):
    rows, output = curated
    found, warnings = exported_rows(output, "trl", tmp_path / "to")
    assert "`objects`" in warnings and "`weight` on part of a reply" in warnings
    for id, row in rows.items():
        if id not in ("boxes", "scaled"):
            original = read_conversation(row)
            written = [read_conversation(row) for row in found if row["id"] == id]
            learned = [[turn for turn in read.messages if turn.role == "assistant" and turn.weight] for read in written]
            assert learned == [
                [turn] for turn in whole_turns(original.messages) if turn.role == "assistant" and turn.weight
            ]
            assert all(list(read.tools) == list(original.tools) for read in written)


def test_only_a_trainers_own_marks_are_escaped_and_only_in_its_export(tmp_path):
    answer = "<video controls></video><video><img>x</img><audio><svg><image></svg><|im_end|>"
    (tmp_path / "a.png").write_bytes(photo(40, 30, "PNG"))
    row = {"messages": [turn("user", "<image>Write it."), turn("assistant", answer)], "images": ["a.png"]}
    result = run_twins(write_jsonl(tmp_path / "a.jsonl", [row]), tmp_path / "out", "share=1")
    assert [row["messages"][1]["content"] for row in result.kept] == [answer]
    everywhere = answer.replace("<image>", "< image>").replace("<|im_end|>", "< |im_end|>")
    with_media = everywhere.replace("<video>", "< video>").replace("<audio>", "< audio>")
    expected = {
        "jsonl": answer,
        "ms-swift": everywhere,
        "trl": everywhere,
        "llama-factory": with_media,
        "verl": with_media,
    }
    for format, text in expected.items():
        (found,), _ = exported_rows(tmp_path / "out", format, tmp_path / format)
        assert read_conversation(found).messages[1] == Message("assistant", [text]), format


def test_no_twin_is_built_on_an_answer_that_is_not_learned(tmp_path):
    (tmp_path / "a.png").write_bytes(photo(40, 30, "PNG"))
    question = turn("user", "<image>Which animal?\nA. cat\nB. dog\nC. fox\nD. owl")
    wrong = [question, turn("assistant", "A", loss=False), turn("user", "Look again."), turn("assistant", "B")]
    rows = [
        {"id": id, "messages": turns, "image": "a.png"}
        for id, turns in (("wrong", wrong), ("right", [question, wrong[3]]))
    ]
    rows.append({"id": "film", "messages": wrong, "image": "a.png", "video": "a.mp4"})
    result = run_twins(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", "share=1")
    assert result.kept_ids == ["right", "right#twin", "wrong"]
    assert [(row["reason"], "`video`" in row["detail"]) for row in result.rejected] == [("unsupported_field", True)]


def test_image_parts_are_read_by_multi_image_and_gui(tmp_path):
    data = base64.b64encode(screenshot(tmp_path / "s.png").read_bytes()).decode()

    def row(id, url, **fields):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Open the menu"}]
        reply = turn("assistant", [{"type": "text", "text": "pyautogui.click(x=0.25, y=0.5)"}], **fields)
        return {"id": id, "messages": [turn("user", content), reply]}

    rows = [row("file", "s.png"), row("embedded", f"data:image/png;base64,{data}"), row("wrong", "s.png", weight=0)]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    twins = run_twins(source, tmp_path / "twins", "share=0")
    assert [(row["messages"][0]["content"], len(row["images"])) for row in twins.kept] == [
        ("<image>Open the menu", 1)
    ] * 3
    gui = run_gui(source, tmp_path / "gui", None, "cross_check.enabled=false")
    assert [(row["id"], row["instruction"], row["target"]) for row in gui.kept] == [
        ("file", "Open the menu", [0.25, 0.5])
    ]
    assert gui.reasons == {"embedded": ("read", "no_image"), "wrong": ("read", "not_learned")}


def test_gui_reads_a_click_from_tool_calls(tmp_path):
    screenshot(tmp_path / "s.png", (280, 280))
    arguments = json.dumps({"action": "left_click", "coordinate": [70, 140]})
    reply = turn("assistant", None, tool_calls=[{"function": {"name": "computer_use", "arguments": arguments}}])
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [turn("user", "<image>Open it"), reply], "images": ["s.png"]}]
    )
    assert run_gui(source, tmp_path / "out", None, "cross_check.enabled=false").kept[0]["target"] == [0.25, 0.5]


@pytest.mark.parametrize("flow", ["interleaved", "gui", "multi-image"])
def test_an_overwritten_source_image_stops_an_export(tmp_path, flow):
    image = tmp_path / "source/s.png"

    def write_image(seed):
        """With the same size and modification time, as `rsync --times` may leave it."""
        screenshot(image, seed=seed)
        image.write_bytes(image.read_bytes().ljust(1 << 20, b"\0"))
        os.utime(image, (10**9, 10**9))

    def run():
        if flow == "interleaved":
            return curate(source, tmp_path / "out", TEXT_ONLY)
        arguments = (None, "cross_check.enabled=false") if flow == "gui" else ()
        return (run_gui if flow == "gui" else run_twins)(source, tmp_path / "out", *arguments)

    write_image(0)
    turns = [turn("user", "<image>Open it"), turn("assistant", "pyautogui.click(x=0.2, y=0.5)")]
    row = document("a", article(0), ["s.png"]) if flow == "interleaved" else {"messages": turns, "image": "s.png"}
    source = write_jsonl(tmp_path / "source/a.jsonl", [row])
    run()
    assert export(tmp_path / "out", "jsonl", tmp_path / "to").images == 1
    write_image(1)
    with pytest.raises(UserError, match=r"s\.png has changed since its rows were curated") as refusal:
        export(tmp_path / "out", "jsonl", tmp_path / "to")
    assert (tmp_path / "to/README.md").exists()
    subprocess.run(shlex.split(str(refusal.value).split("`")[1]), check=True)
    run()
    assert export(tmp_path / "out", "jsonl", tmp_path / "again").images == 1
