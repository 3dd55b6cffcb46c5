"""Finds objects with a transformers model, closed-set or open-vocabulary. It needs the extra `all`."""

import difflib
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from jori.infra.errors import UserError
from jori.infra.models.loading import Options, load

_MIN_SCORE, _MAX_OBJECTS = 0.05, 100
_NMS_IOU = 0.7  # intersection over union
_OWLS, _DINOS = ("owlvit", "owlv2"), ("grounding-dino", "mm-grounding-dino")
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_UNUSED_CLASS = "n/a"  # COCO's numbering has gaps
_SURE_OF_A_CLASS, _SURE_SCORES = 0.7, dict.fromkeys(_OWLS, 0.1) | dict.fromkeys(_DINOS, 0.3)

Found = tuple[float, str, list[float]]  # the score, the tag and the box


class Detector:
    def __init__(self, name: str, revision: str | None, labels: tuple[str, ...]) -> None:
        self._processor, self._model = load(name, revision, _from_pretrained)
        self._labels = list(dict.fromkeys(filter(None, map(str.strip, labels))))
        self._kind = self._model.config.model_type
        if self._kind not in (*_OWLS, *_DINOS):
            self._tags = _wanted_classes(name, self._model.config.id2label, self._labels)
        elif self._kind in _DINOS and len(self._dino_prompt(self._labels)[1]) < len(self._labels):
            raise UserError(f"detector.labels is too long: {name} reads {self._model.config.max_text_len} tokens.")

    def needs_labels(self) -> bool:
        return self._kind in (*_OWLS, *_DINOS) and not self._labels

    @torch.inference_mode()
    def detect(self, jpeg: bytes, labels: Sequence[str] = ()) -> list[dict[str, Any]]:
        """The likeliest first. A box is [x1, y1, x2, y2], from 0 to 1; `sure` goes by its family's usual bar.

        `labels` are what to look for in this image, if the detector `needs_labels`.
        """
        image = Image.open(io.BytesIO(jpeg), formats=["JPEG"]).convert("RGB")
        if self._kind in (*_OWLS, *_DINOS):
            found = (self._ask_owl if self._kind in _OWLS else self._ask_dino)(image, self._labels or list(labels))
        else:
            found = self._find_classes(image)
        usual = _SURE_SCORES.get(self._kind, _SURE_OF_A_CLASS)
        return [detection | {"sure": detection["score"] >= usual} for detection in best_objects(found)]

    def _run(self, image: Image.Image, **text: Any) -> Any:
        return self._model(**self._processor(images=image, return_tensors="pt", **text).to(self._model.device))

    def _find_classes(self, image: Image.Image) -> Iterator[Found]:
        # Families differ in how logits become scores, which their processors know.
        (found,) = self._processor.post_process_object_detection(self._run(image), _MIN_SCORE, [(1, 1)])
        for score, number, box in zip(*(found[name].tolist() for name in ("scores", "labels", "boxes")), strict=True):
            if number in self._tags:
                yield score, self._tags[number], box

    def _ask_owl(self, image: Image.Image, labels: list[str]) -> Iterator[Found]:
        outputs = self._run(image, text=[labels], truncation=True)
        boxes = outputs.pred_boxes[0].cpu()
        if self._kind == "owlv2":  # it pads the image to a square, and counts in that
            boxes = boxes * max(image.size) / torch.tensor(image.size * 2)
        return _labelled(labels, outputs.logits[0], boxes)

    def _ask_dino(self, image: Image.Image, labels: list[str]) -> Iterator[Found]:
        prompt, places = self._dino_prompt(labels)
        outputs = self._run(image, text=prompt)
        # It scores tokens. Read back as text, those would give parts and blends of labels.
        logits = torch.stack([outputs.logits[0][:, tokens].amax(1) for tokens in places], 1)
        return _labelled(labels, logits, outputs.pred_boxes[0])

    def _dino_prompt(self, labels: list[str]) -> tuple[str, list[slice]]:
        return dino_prompt(self._processor.tokenizer, labels, self._model.config.max_text_len)


def _labelled(labels: list[str], logits: torch.Tensor, boxes: torch.Tensor) -> Iterator[Found]:
    """`logits` is boxes × labels, and a box is its centre and size."""
    best, numbers = logits.max(1)
    tags = [labels[number] for number in numbers.tolist()]
    corners = torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)
    return zip(best.sigmoid().tolist(), tags, corners.tolist(), strict=True)


def best_objects(found: Iterable[Found]) -> list[dict[str, Any]]:
    kept: list[dict[str, Any]] = []
    for score, tag, corners in sorted((detection for detection in found if detection[0] >= _MIN_SCORE), reverse=True):
        box = [round(min(max(value, 0.0), 1.0), 4) for value in corners]
        if _area(box) and all(detection["tag"] != tag or _iou(detection["box"], box) <= _NMS_IOU for detection in kept):
            kept.append({"tag": tag, "box": box, "score": round(score, 4)})
            if len(kept) == _MAX_OBJECTS:
                break
    return kept


def _area(box: list[float]) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _iou(box: list[float], other: list[float]) -> float:
    shared = _area([*map(max, box[:2], other[:2]), *map(min, box[2:], other[2:])])
    return shared / (_area(box) + _area(other) - shared)


def _wanted_classes(name: str, classes: dict[int, str], labels: list[str]) -> dict[int, str]:
    known = {tag.casefold() for tag in classes.values()} - {_UNUSED_CLASS}
    wanted = {label.casefold() for label in labels} or known
    if unknown := min(wanted - known, default=None):
        nearest = ", ".join(difflib.get_close_matches(unknown, known, cutoff=0))
        raise UserError(
            f"detector.labels has '{unknown}', which {name} does not know; its nearest tags are {nearest}. "
            "An open-vocabulary model, such as google/owlv2-base-patch16-ensemble, takes any label."
        )
    return {number: tag for number, tag in classes.items() if tag.casefold() in wanted}


def dino_prompt(tokenizer: Any, labels: list[str], max_tokens: int) -> tuple[str, list[slice]]:
    """As many of the first labels as fit, as one text, and where the tokens of each are in it."""
    phrases = [f"{label.lower()}." for label in labels]
    starts = itertools.accumulate((len(tokenizer.tokenize(phrase)) for phrase in phrases), initial=1)
    places = [slice(start, end - 1) for start, end in itertools.pairwise(starts) if end < max_tokens]
    return " ".join(phrases[: len(places)]), places


def _from_pretrained(name: str, options: Options) -> tuple[Any, Any]:
    config = transformers.AutoConfig.from_pretrained(name, **options)
    kinds: tuple[Any, Any]
    if config.model_type in (*_OWLS, *_DINOS):
        kinds = transformers.AutoProcessor, transformers.AutoModelForZeroShotObjectDetection
    elif type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        kinds = transformers.AutoImageProcessor, transformers.AutoModelForObjectDetection
    else:
        raise ValueError(f"it is a {config.model_type} model, not an object detector that jori knows")
    renamed = replace_timm_resnet(config)
    model, loaded = kinds[1].from_pretrained(
        name, config=config, key_mapping=renamed, dtype=torch.float32, output_loading_info=True, **options
    )
    if loaded["missing_keys"]:  # they would be left random
        raise ValueError(f"its checkpoint lacks weights such as {min(loaded['missing_keys'])}")
    return kinds[0].from_pretrained(name, **options), model


def replace_timm_resnet(config: Any) -> dict[str, str] | None:
    """DETR's checkpoints name a ResNet of timm's, which needs torchvision. transformers has the same network.

    Changes the config where that can be done, and gives the patterns that rename the checkpoint's weights.
    """
    named: Any = getattr(config, "backbone_config", None)
    is_timm_resnet = named and named.model_type == "timm_backbone" and named.backbone in _RESNET_DEPTHS
    if not is_timm_resnet or getattr(config, "dilation", False):
        return None
    config.backbone_config = transformers.AutoConfig.for_model(
        "resnet", depths=_RESNET_DEPTHS[named.backbone], out_indices=named.out_indices
    )
    stem = "model.embedder.embedder"
    names = {r"model\.conv1\.": f"{stem}.convolution.", r"model\.bn1\.": f"{stem}.normalization."}
    within_block = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for layer in range(3):
        within_block[f"conv{layer + 1}"] = f"layer.{layer}.convolution"
        within_block[f"bn{layer + 1}"] = f"layer.{layer}.normalization"
    return names | {
        rf"model\.layer{stage + 1}\.(\d+)\.{old}\.": rf"model.encoder.stages.{stage}.layers.\1.{new}."
        for stage in range(4)
        for old, new in within_block.items()
    }
