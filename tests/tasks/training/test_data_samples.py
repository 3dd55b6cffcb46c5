import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jori.infra import storage
from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.training.data.datasets import Entry
from jori.tasks.training.data.images import image_info
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.data.samples import RowEncoder
from tests.tasks.training.data_inputs import (
    chat,
    document,
    encoder_of,
    packs_of,
    picture,
    plan_of,
    text_of,
    write_output,
)

QWEN = "qwen3_vl"


def made(folder, flow, row, max_length=256, family=QWEN):
    ingredient = plan_of(write_output(folder, flow, [row])).stages[0].ingredients[0]
    return RowEncoder(encoder_of(family), ingredient, max_length, 0).encode(Entry("", "", row), 0)


@pytest.mark.parametrize("family", [QWEN, "idefics3"])
@pytest.mark.parametrize("seed", range(5))
def test_documents_split_between_blocks_and_learn_all_their_text(tmp_path, family, seed):
    rng, blocks = random.Random(seed), []
    for _ in range(12):
        blocks += [("a.png", rng.randint(9, 99), rng.randint(9, 99)), f"({'x' * rng.choice([3, 30, 50, 200])})"]
    samples = made(tmp_path, "interleaved", document("d", *blocks), 64, family).samples
    texts = [text_of(sample, family, learned=True) for sample in samples]
    assert "".join(texts) == "".join(blocks[1::2])
    assert all(
        sum(text.count(block) for text in texts) == blocks.count(block) for block in blocks[1::2] if len(block) < 64
    )
    slot = encoder_of(family).chat_tokenizer.special["<|image_pad|>" if family == QWEN else "<image>"]
    for sample in samples:
        assert len(sample.tokens) <= 64
        assert (sample.tokens == slot).sum() == sum(image.tokens for image in sample.images)
        assert not sample.positions[:, 0].any()


def test_a_document_goes_on_without_an_image_that_no_pack_could_hold(tmp_path):
    (sample,), skipped, *_ = made(tmp_path, "interleaved", document("d", "a", "b", ("a.png", 500, 500), "c"), 12)
    assert (text_of(sample, QWEN), sample.images, skipped) == ("a\n\nbc", (), "too_long")


def test_a_long_conversation_is_cut_after_a_whole_exchange(tmp_path):
    row = chat("a", "Q", "one", "<image>", "two", "<image>", "x" * 99, images=[picture(tmp_path / "a.png")] * 2)
    (sample,) = made(tmp_path, "multi-image", row, 80).samples
    assert (text_of(sample, QWEN, learned=True), len(sample.images)) == ("one<|im_end|>two<|im_end|>", 1)
    assert made(tmp_path, "multi-image", row, 9)[:2] == ([], "too_long")


@pytest.mark.parametrize(("kind", "opening"), [("corrected", ""), ("confirmed", "It is B")])
def test_a_wrong_opening_is_not_learned(tmp_path, kind, opening):
    row = chat("a", "Q", "<think>\nIt is B. Wait, no.\n</think>", images=[], kind=kind, short="It is B")
    (sample,) = made(tmp_path, "reasoning", row).samples
    assert text_of(sample, QWEN, learned=True) == f"<think>\n{opening}. Wait, no.\n</think><|im_end|>"
    assert "It is B" in text_of(sample, QWEN)


@pytest.mark.parametrize(
    ("family", "place"),
    [("idefics3", "0.25"), (QWEN, '"point_2d": [250, 500]'), ("qwen2_5_vl", '"point_2d": [35, 28]')],
)
def test_gui_places_are_in_the_models_convention(tmp_path, family, place):
    row = chat("a", "<image>Q", marks.mark([0.25, 0.5]), images=["a.png"], width=2000, height=1000, target=[0.25, 0.5])
    (sample,) = made(tmp_path, "gui", row, family=family).samples
    assert place in text_of(sample, family, learned=True)
    assert family != "qwen2_5_vl" or sample.images[0].grid == (56 // 14, 140 // 14)


def test_pdf_questions_get_the_whole_document_or_a_window_around_their_chunk(tmp_path):
    pages = [None if number == 2 else picture(tmp_path / f"{number}.png") for number in range(1, 31)]
    chunk = {"images": pages[14:16], "document": "a.pdf", "pages": [15, 16], "language": "en"}
    kept = [
        chat(id, "[Page 15]\n<image>\n[Page 16]\n<image>\nWhy?", "So.", standalone=id == "whole", **chunk)
        for id in ("whole", "chunk")
    ]
    source = write_output(tmp_path / "o", "pdf", kept, documents=[{"id": "a.pdf", "images": pages}])

    def shown(max_length):
        plan, seen = plan_of(mixture=[{"source": source, "context": "document"}], max_length=max_length), {}
        for sample in (sample for pack in packs_of(plan, 12, family=QWEN) for sample in pack):
            numbers = tuple(map(int, re.findall(r"\[Page (\d+)]\n<", text_of(sample, QWEN))))
            assert [image.path for image in sample.images] == [pages[number - 1] for number in numbers]
            assert "<|vision_end|>\nWhy?<|im_end|>" in text_of(sample, QWEN)
            seen.setdefault(sample.id, set()).add(numbers)
        return seen

    assert shown(800) == {"whole": {(1, *range(3, 31))}, "chunk": {(15, 16)}}
    assert len(windows := shown(160)["whole"]) > 2
    assert all({15, 16} < set(one) and one == tuple(range(one[0], one[-1] + 1)) for one in windows)


@pytest.mark.parametrize("context", ["chunk", "document"])
def test_a_question_across_pages_keeps_its_evidence_and_as_many_other_pages_as_fit(tmp_path, context):
    pages = [picture(tmp_path / f"{number}.png") for number in range(1, 31)]
    own = {"images": pages[:20], "pages": [*range(1, 21)], "required_pages": [2, 19], "standalone": True}
    row = chat("a", "<image>\n" * 20 + "Why?", "So.", document="a.pdf", language="en", **own)
    source = write_output(tmp_path / "o", "pdf", [row], documents=[{"id": "a.pdf", "images": pages}])

    def shown(max_length):
        plan = plan_of(mixture=[{"source": source, "context": context}], max_length=max_length)
        texts = (text_of(sample, QWEN) for pack in packs_of(plan, 6, family=QWEN) for sample in pack)
        return {tuple(map(int, re.findall(r"\[Page (\d+)]", text))) for text in texts}

    assert shown(900) == {tuple(range(1, 21 if context == "chunk" else 31))}
    assert len(some := shown(160)) > 2 and all({2, 19} < set(numbers) and len(numbers) < 20 for numbers in some)


def parts(*content):
    return {"messages": [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "A"}]}


@pytest.mark.parametrize(
    "row",
    [
        chat("a", "<image>Q", "A", "unanswered", images=["a.png"]),
        {"conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}], "image": "a.png"},
        chat("a", "Q", "A", images=["a.png"]),
        parts({"type": "image"}, {"type": "text", "text": "Q"}) | {"images": ["a.png"]},
        parts({"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q"}),
    ],
)
def test_users_layouts_give_the_same_sample_and_bad_rows_are_unfit(tmp_path, row):
    picture(tmp_path / "images/a.png", 64, 64)
    bad = [{"messages": 3}, chat("b", "Q"), chat("b", "Q", " "), parts({"type": "video"}), chat("b", "Q", "<image>")]
    (tmp_path / "a.jsonl").write_text("\n".join([*map(json.dumps, [row, *bad]), "{cut"]))
    pack, skipped = Packer(plan_of(tmp_path), 0, 0, encoder_of(QWEN), None).next_pack()
    image = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
    expected = f"<|im_start|>user\n{image}Q<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    assert ({text_of(sample, QWEN) for sample in pack}, set(skipped)) == ({expected}, {"unfit"})


def test_images_may_be_embedded_in_parquet(tmp_path):
    path = picture(tmp_path / "a.png")
    row = chat("a", "<image>Q", "A", images=[{"bytes": storage.read(path), "path": None}])
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    (image,) = packs_of(plan_of(tmp_path / "a.parquet"), 1)[0][0].images
    assert encoder_of().pixels(image).equal(encoder_of().pixels(image._replace(path=path)))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_large_images_upright_size_comes_from_its_header(folder, name, monkeypatch):
    (exif := Image.Exif())[0x112] = 6
    path = picture(f"{folder}/{name}", 600, 400, exif=exif)
    dataset, read, sizes = plan_of(write_output(folder, "pdf", [chat("a", "Q", "A")])).datasets[0], storage.read, []
    monkeypatch.setattr(storage, "read", lambda *where: sizes.append(len(content := read(*where))) or content)
    assert image_info(dataset, "", name)[:3] == (path, 400, 600)
    assert sum(sizes) < storage.stat(path).size
