import json
import string
from types import SimpleNamespace

import pytest
import torch
import transformers

from jori.infra.errors import UserError
from jori.infra.models.detector import Detector, _iou, best_objects, dino_prompt
from jori.infra.models.loading import _on_freest_gpu
from tests.helpers import photo

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] . red cup dog".split()


def bert_tokenizer():
    return transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})


def tiny_owl(folder, family):
    pieces = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {piece: number for number, piece in enumerate(["!", *pieces, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], pad_token="!", model_max_length=16)
    config = getattr(transformers, f"{family}Config")(
        text_config=LAYERS | {"vocab_size": len(vocabulary)},
        vision_config=LAYERS | {"image_size": 32, "patch_size": 16},
        projection_dim=32,
    )
    model = getattr(transformers, f"{family}ForObjectDetection")(config)
    # So each of the four patches finds itself, with a score of 0.5.
    for head in (model.box_head, model.class_head):
        for weights in head.parameters():
            weights.data.zero_()
    images = getattr(transformers, f"{family}ImageProcessorPil")(size={"height": 32, "width": 32})
    return saved(folder, model, getattr(transformers, f"{family}Processor")(images, tokenizer))


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def test_detr_finds_the_annotated_objects(small_detector, shared):
    coco = json.loads((shared / "data/coco/annotations/instances_val2017.json").read_text())
    image = next(image for image in coco["images"] if image["id"] == 252219)
    boxes = [one["bbox"] for one in coco["annotations"] if (one["image_id"], one["category_id"]) == (252219, 1)]
    jpeg = (shared / "data/coco/val2017" / image["file_name"]).read_bytes()
    found = Detector(small_detector, None, ("Person", "umbrella")).detect(jpeg)
    assert {one["tag"] for one in found} == {"person", "umbrella"} and len(boxes) == 3
    people = [one["box"] for one in found if one["tag"] == "person" and one["score"] > 0.9]
    for x, y, w, h in boxes:
        box = [x / image["width"], y / image["height"], (x + w) / image["width"], (y + h) / image["height"]]
        assert max(_iou(box, person) for person in people) > 0.8


def test_a_label_that_a_closed_set_lacks(small_detector):
    with pytest.raises(UserError, match=r"has 'persons'.*nearest tags are person"):
        Detector(small_detector, None, ("cup", "persons"))


@pytest.mark.parametrize(("family", "top"), [("OwlViT", 0.25), ("Owlv2", 0.5)])
def test_an_owls_boxes_count_in_the_image_not_its_padding(tmp_path, family, top):
    name = tiny_owl(tmp_path, family)
    found = Detector(name, None, ("red cup", "a label that is longer than the model reads")).detect(photo(64, 32))
    assert {(one["tag"], one["score"]) for one in found} == {("red cup", 0.5)}
    assert min(one["box"] for one in found)[:3] == pytest.approx([0.25, top, 0.75], abs=0.001)
    unlabelled = Detector(name, None, ())
    assert unlabelled.needs_labels()
    assert {one["tag"] for one in unlabelled.detect(photo(64, 32), ["dog"])} == {"dog"}


def test_grounding_dino_tags_with_whole_labels(tmp_path):
    torch.manual_seed(0)
    swin = transformers.SwinConfig(embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2])
    config = transformers.GroundingDinoConfig(
        backbone_config=swin,
        text_config=LAYERS | {"model_type": "bert", "vocab_size": len(WORDS)},
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        num_feature_levels=2,
        num_queries=20,
    )
    images = transformers.GroundingDinoImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    processor = transformers.GroundingDinoProcessor(images, bert_tokenizer())
    name = saved(tmp_path, transformers.GroundingDinoForObjectDetection(config), processor)
    found = Detector(name, None, ("Red cup", "dog")).detect(photo(64, 32))
    assert found and {one["tag"] for one in found} <= {"Red cup", "dog"}
    with pytest.raises(UserError, match="too long"):
        Detector(name, None, ("red " * 300,))


def test_each_label_of_a_dino_prompt_gets_its_own_tokens():
    tokenizer = bert_tokenizer()
    prompt, places = dino_prompt(tokenizer, ["Red cup", "dog", "red " * 300], 256)
    assert [tokenizer(prompt).tokens()[place] for place in places] == [["red", "cup"], ["dog"]]


def test_duplicates_and_unlikely_objects_go():
    box, nearly = [-0.1, 0.123456, 0.5, 0.5], [0.01, 0.12, 0.5, 0.5]
    found = [(0.8, "cup", nearly), (0.9, "cup", box), (0.7, "bowl", nearly), (0.04, "dog", box)]
    assert best_objects([*found, (0.9, "cat", [1.1, 0, 1.2, 1])]) == [
        {"tag": "cup", "box": [0, 0.1235, 0.5, 0.5], "score": 0.9},
        {"tag": "bowl", "box": nearly, "score": 0.7},
    ]
    many = best_objects((0.1 + number / 1000, str(number), box) for number in range(150))
    assert [one["tag"] for one in many] == [str(number) for number in range(149, 49, -1)]


def test_a_name_that_is_no_detector(tmp_path):
    with pytest.raises(UserError, match=r"^Cannot load the model nobody/nothing: it is not a folder[^.]*\.$"):
        Detector("nobody/nothing", None, ())
    with pytest.raises(UserError, match="a bert model, not an object detector"):
        Detector(saved(tmp_path, transformers.BertConfig()), None, ())


def test_copies_spread_over_the_gpus(monkeypatch):
    free, current = [9, 10, 2], []

    def move(device):
        free[int(device.removeprefix("cuda:"))] -= 2

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu], 80))
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    for _ in range(3):
        _on_freest_gpu(SimpleNamespace(to=move))
    assert current == [1, 0, 1]
