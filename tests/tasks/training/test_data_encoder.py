import errno
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from jori.infra import storage
from jori.infra.errors import RunError
from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.conversation import Conversation, Message
from jori.tasks.training.data import images
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import ImageInfo
from jori.tasks.training.job import ModelFiles
from jori.tasks.training.packs import SampleImage, UnreadableImage
from tests.tasks.training.data_inputs import encoder_of, model_folder, picture, text_of
from tests.tiny_models import FAMILIES

TURNS = [
    Message("user", [None, "\nWhat is 이것?\n", None]),
    Message("assistant", ["<think>\nHm.\n</think>\nIt is red."]),
    Message("user", ["And this?", None]),
    Message("assistant", ["A square"]),
]
MESSAGES = [
    {"role": role, "content": [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]}
    for role, parts, *_ in TURNS
]


def stock_processor(name, monkeypatch):
    kind = transformers.AutoConfig.from_pretrained(name).model_type
    if kind == "idefics3":
        return transformers.AutoProcessor.from_pretrained(name)
    # Its video half needs torchvision.
    monkeypatch.setattr(transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    processor = transformers.Qwen3VLProcessor if kind == "qwen3_vl" else transformers.Qwen2_5_VLProcessor
    pillow = transformers.Qwen2VLImageProcessorPil.from_pretrained(name)
    return processor(pillow, tokenizer, None, chat_template=tokenizer.chat_template)


def compare(encoder, processor, folder, sizes):
    paths = [picture(folder / f"{width}x{height}.png", width, height) for width, height in sizes]
    uses = [encoder.vision.use(ImageInfo(path, *size)) for path, size in zip(paths, sizes, strict=True)]
    sample = encoder.conversation("a", Conversation(TURNS, []), uses)
    text = processor.apply_chat_template(MESSAGES, tokenize=False)
    stock = processor(text=[text], images=[[Image.open(path).convert("RGB") for path in paths]], return_tensors="pt")
    assert sample.tokens.tolist() == stock["input_ids"][0].tolist()
    pixels = torch.cat([encoder.pixels(use) for use in uses])
    torch.testing.assert_close(pixels, stock["pixel_values"].squeeze(0), atol=1e-6, rtol=0)
    return sample, stock


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_pixels_and_positions_are_those_of_transformers(family, tmp_path, monkeypatch):
    name, rng = model_folder(family), random.Random(0)
    processor, model = stock_processor(name, monkeypatch), transformers.AutoModel.from_pretrained(name)
    for _ in range(15):
        sizes = [(rng.randint(5, 300), rng.randint(5, 300)) for _ in range(3)]
        sample, stock = compare(encoder_of(family), processor, tmp_path, sizes)
        if family != "idefics3":
            kinds = (stock["input_ids"] == model.config.image_token_id).int()
            positions, _ = model.get_rope_index(stock["input_ids"], kinds, image_grid_thw=stock["image_grid_thw"])
            assert sample.positions.tolist() == positions[:, 0].tolist()


def test_the_real_smolvlm_agrees(small_vlm, tmp_path, monkeypatch):
    encoder = Encoder(ModelFiles(name=small_vlm), TrainSettings())
    sample, _ = compare(encoder, stock_processor(small_vlm, monkeypatch), tmp_path, [(900, 230), (40, 200), (999, 90)])
    learned = " <think>\nHm.\n</think>\nIt is red.<end_of_utterance> A square<end_of_utterance>"
    assert encoder.tokenizer.decode(sample.tokens[sample.learned]) == learned


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_processor_resizes_as_training_did(family, tmp_path, monkeypatch):
    name = model_folder(family)
    encoder = Encoder(ModelFiles(name=name), TrainSettings(images={"max_pixels": 2100}))
    encoder.save(str(tmp_path))
    transformers.AutoConfig.from_pretrained(name).save_pretrained(tmp_path)
    sample, _ = compare(encoder, stock_processor(tmp_path, monkeypatch), tmp_path, [(200, 200), (90, 40), (9, 9)])
    assert sample.images[0].tokens < encoder_of(family).vision.use(ImageInfo("", 200, 200)).tokens


def test_limits_under_older_names_or_in_the_processors_file_are_replaced(tmp_path, monkeypatch):
    folder = shutil.copytree(model_folder("qwen2_5_vl"), tmp_path / "model")
    older = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12_845_056}
    (folder / "preprocessor_config.json").write_text(json.dumps(older))
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": older}))
    assert Encoder(ModelFiles(name=str(folder)), TrainSettings()).coordinates["max_pixels"] == 12_845_056
    Encoder(ModelFiles(name=str(folder)), TrainSettings(images={"max_pixels": 5000})).save(str(folder))
    assert stock_processor(folder, monkeypatch).image_processor.size["longest_edge"] == 5000


def test_the_type_smolvlm_is_encoded_like_idefics3(tmp_path, monkeypatch):
    folder = shutil.copytree(model_folder("idefics3"), tmp_path / "model")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"idefics3', '"smolvlm'))
    encoder = Encoder(ModelFiles(name=str(folder)), TrainSettings())
    compare(encoder, stock_processor(model_folder("idefics3"), monkeypatch), tmp_path, [(90, 30), (9, 9), (40, 99)])


def test_answers_are_learned_with_their_end_and_without_their_header():
    sample = encoder_of("qwen2_5_vl").conversation("a", Conversation(TURNS, []), [SampleImage("", 1, (2, 2))] * 3)
    assert text_of(sample, "qwen2_5_vl", True) == "<think>\nHm.\n</think>\nIt is red.<|im_end|>A square<|im_end|>"


def test_a_thinking_template_neither_drops_nor_doubles_a_thought():
    encoder = Encoder(ModelFiles(name=model_folder("qwen3_vl")), TrainSettings())
    encoder.tokenizer.chat_template = (
        "{% for one in messages %}<|im_start|>{{ one.role }}\n{% if loop.last %}<think>\n\n</think>\n\n{% endif %}"
        "{{ one.content[0].text.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    )
    text = text_of(encoder.conversation("a", Conversation([Message("user", ["Q"]), TURNS[1]] * 2, []), []), "qwen3_vl")
    assert (
        text
        == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\nHm.\n</think>\nIt is red.<|im_end|>\n" * 2
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_text_that_spells_a_special_token_stays_text(family):
    encoder = encoder_of(family)
    special = list(encoder.chat_tokenizer.special.values())
    text = " ".join(encoder.chat_tokenizer.special)
    exchanges = [Conversation([Message("user", [said]), Message("assistant", [said])], []) for said in ("a", text)]
    plain, spelling = (encoder.conversation("a", exchange, []) for exchange in exchanges)
    assert np.isin(spelling.tokens, special).sum() == np.isin(plain.tokens, special).sum()
    assert text_of(spelling, family).count(text) == 2


def test_a_bad_image_is_unreadable_but_an_outage_fails_the_run(tmp_path, monkeypatch):
    use = encoder_of().vision.use(ImageInfo(picture(tmp_path / "a.png"), 40, 30))
    (tmp_path / "cut.png").write_bytes((content := storage.read(use.path))[:200])
    for name in ("cut.png", "missing.png"):
        with pytest.raises(UnreadableImage):
            encoder_of().pixels(use._replace(path=str(tmp_path / name)))

    def read(path):
        if next(failures, None):
            raise OSError(errno.ECONNABORTED, "No answer", path)
        return content

    monkeypatch.setattr(images, "_WAITS", (0, 0))
    monkeypatch.setattr(storage, "read", read)
    failures = iter([True] * 2)
    assert encoder_of().pixels(use).shape == (5, 3, 32, 32)
    failures = iter([True] * 3)
    with pytest.raises(RunError, match="No answer"):
        encoder_of().pixels(use)
