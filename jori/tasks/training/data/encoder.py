"""A model's processor: its tokenizer and chat template, and how it turns an image into tokens, positions and pixels.

The results are those of transformers' Pillow processors. Qwen's own processor classes would need torchvision.
"""

import json
import math
import shutil
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.utils import cached_file

from jori.infra.errors import UserError
from jori.infra.models.loading import Options, cached_first, processor_class
from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.conversation import Conversation, Message
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.data.images.load import is_too_thin
from jori.tasks.training.data.images import ImageInfo, perceptual_hash, read_image
from jori.tasks.training.data.processor import ProcessorVision
from jori.tasks.training.data.text import ChatTokenizer
from jori.tasks.training.families import Plain, family_of
from jori.tasks.training.job import ModelFiles
from jori.tasks.training.models import local_folder_or_name
from jori.tasks.training.packs import Sample, SampleImage, Unfit


def _normalised(processor: Any, pixels: torch.Tensor) -> torch.Tensor:
    """From bytes whose third axis from the end is the channel."""
    values = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    if processor.do_rescale:
        values *= processor.rescale_factor
    if processor.do_normalize:
        values -= torch.tensor(processor.image_mean).view(-1, 1, 1)
        values /= torch.tensor(processor.image_std).view(-1, 1, 1)
    return values


class QwenVision:
    mark = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, processor: Any, config: Any, max_pixels: int | None) -> None:
        self.processor, self.image_token = processor, config.image_token_id
        self.resample = processor.resample
        self.patch, self.merge = processor.patch_size, processor.merge_size
        self.max_pixels = max_pixels or processor.size["longest_edge"]
        self.min_pixels = min(processor.size["shortest_edge"], self.max_pixels)
        self.limits = {"size": {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}}
        self.convention = Convention("qwen2.5-vl" if config.model_type == "qwen2_5_vl" else "qwen3-vl", self.max_pixels)

    def frame(self, width: int, height: int) -> tuple[int, int]:
        if is_too_thin(width, height):
            raise Unfit(f"An image of {width}×{height} pixels is too thin for Qwen.")
        return smart_resize(height, width, self.patch * self.merge, self.min_pixels, self.max_pixels)[::-1]

    def use(self, image: ImageInfo) -> SampleImage:
        columns, rows = (side // self.patch for side in self.frame(image.width, image.height))
        return SampleImage(image.path, rows * columns // self.merge**2, (rows, columns), image.hash)

    def placeholder(self, image: SampleImage) -> str:
        return self.mark.replace("<|image_pad|>", "<|image_pad|>" * image.tokens)

    def positions(self, tokens: np.ndarray, images: Sequence[SampleImage]) -> np.ndarray:
        """An image's tokens count rows and columns from where it starts, and it takes up its longer side."""
        positions = np.tile(np.arange(len(tokens)), (3, 1))
        slots, seen = np.flatnonzero(tokens == self.image_token), 0
        for image in images:
            start, rows, columns = slots[seen], image.grid[0] // self.merge, image.grid[1] // self.merge
            end, seen = start + image.tokens, seen + image.tokens
            positions[:, start:end] = positions[0, start] + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, end:] -= image.tokens - max(rows, columns)
        return positions

    def pixels(self, rgb: Image.Image, image: SampleImage) -> torch.Tensor:
        (rows, columns), patch, merge = image.grid, self.patch, self.merge
        resized = torch.from_numpy(np.array(rgb.resize((columns * patch, rows * patch), self.processor.resample)))
        blocks = resized.view(rows // merge, merge, patch, columns // merge, merge, patch, 3)
        patches = _normalised(self.processor, blocks.permute(0, 3, 1, 4, 6, 2, 5)).view(rows * columns, 3, 1, -1)
        return patches.expand(-1, -1, self.processor.temporal_patch_size, -1).reshape(rows * columns, -1)


class SmolVision:
    mark = "<image>"
    convention = Convention("0-1")

    def __init__(self, processor: Any, config: Any, max_pixels: int | None) -> None:
        self.processor, self.tile = processor, processor.max_image_size["longest_edge"]
        self.resample = processor.resample
        self.tile_tokens = (self.tile // config.vision_config.patch_size // config.scale_factor) ** 2
        self.longest = processor.size["longest_edge"]
        if max_pixels:  # it can only limit the longer side, and in whole tiles
            self.longest = min(self.longest, max(math.isqrt(max_pixels) // self.tile, 1) * self.tile)
        self.max_pixels, self.limits = self.longest**2, {"size": {"longest_edge": self.longest}}

    def frame(self, width: int, height: int) -> tuple[int, int]:
        if not self.processor.do_resize:
            return width, height
        return get_resize_output_image_size(np.empty((0, height, width)), self.longest)[::-1]

    def use(self, image: ImageInfo) -> SampleImage:
        width, height = self.frame(image.width, image.height)
        along = math.ceil(max(width, height) / self.tile)
        if along == 1 or not self.processor.do_image_splitting:
            return SampleImage(image.path, self.tile_tokens, (0, 0), image.hash)
        side, aspect = along * self.tile, width / height
        across = max(math.ceil(int(side / aspect if width >= height else side * aspect) / self.tile), 1)
        grid = (across, along) if width >= height else (along, across)
        return SampleImage(image.path, (along * across + 1) * self.tile_tokens, grid, image.hash)

    def placeholder(self, image: SampleImage) -> str:
        (rows, columns), around, slots = image.grid, "<fake_token_around_image>", self.mark * self.tile_tokens
        lines = [
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{around}<global-img>{slots}{around}"

    def positions(self, tokens: np.ndarray, images: Sequence[SampleImage]) -> np.ndarray:
        return np.arange(len(tokens))[None]

    def pixels(self, rgb: Image.Image, image: SampleImage) -> torch.Tensor:
        (rows, columns), tile, resample = image.grid, self.tile, self.processor.resample
        rgb, tiles = rgb.resize(self.frame(*rgb.size), resample), []
        if rows:
            rgb = rgb.resize((columns * tile, rows * tile), resample)
            tiles = list(np.asarray(rgb).reshape(rows, tile, columns, tile, 3).swapaxes(1, 2))
        whole = np.asarray(rgb.resize((tile, tile), resample))[None]
        return _normalised(self.processor, torch.from_numpy(np.concatenate([*tiles, whole])).permute(0, 3, 1, 2))


_KINDS: dict[str, tuple[type[QwenVision | SmolVision], Any, str]] = {
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        (QwenVision, Qwen2VLImageProcessorPil, "Qwen3VLProcessor"),
    ),
    "qwen2_5_vl": (QwenVision, Qwen2VLImageProcessorPil, "Qwen2_5_VLProcessor"),
    "idefics3": (SmolVision, Idefics3ImageProcessorPil, "Idefics3Processor"),
    "smolvlm": (SmolVision, SmolVLMImageProcessorPil, "SmolVLMProcessor"),
}
_REMEMBERED_IMAGES = 1 << 17
_VIDEO_FILE = "video_preprocessor_config.json"
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")
_USUAL_CONTEXT = 32_768


class Encoder:
    def __init__(self, model: ModelFiles, settings: TrainSettings) -> None:
        self.perceptual_hashes = OrderedDict[str, int]()  # of the images loaded lately, by hash or path
        folder = local_folder_or_name(model, weights=False)
        cached_first(folder, model.revision, partial(self._load, settings.images.max_pixels))

    def _load(self, max_pixels: int | None, name: str, at: Options) -> None:
        config = transformers.AutoConfig.from_pretrained(name, **at)
        self.context_length: int = getattr(config.get_text_config(), "max_position_embeddings", _USUAL_CONTEXT)
        processor = processor_class(config).from_pretrained(name, **at) if family_of(config) is Plain else None
        self.tokenizer: Any = (
            processor.tokenizer if processor else transformers.AutoTokenizer.from_pretrained(name, **at)
        )
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise UserError(f"{name} has no tokenizer of the `tokenizers` library, which jori needs for its labels.")

        described, extra = transformers.ProcessorMixin.get_processor_dict(name, **at)
        template = described.pop("chat_template", None) or extra.get("chat_template") or self.tokenizer.chat_template
        if not (template := template.get("default") if isinstance(template, dict) else template):
            raise UserError(f"{name} has no chat template. Train an instruct model, or add chat_template.jinja.")
        self.tokenizer.chat_template = template
        self.vision: QwenVision | SmolVision | ProcessorVision
        if processor:
            self.vision = own = ProcessorVision(processor, config, max_pixels)
            self.chat_tokenizer = ChatTokenizer(self.tokenizer, own.mark, own.markup_tokens)
            own.check(lambda parts, images: self.conversation("", Conversation([Message("user", parts)], []), images))
        else:
            vision, images, class_name = _KINDS[config.model_type]
            self.vision = vision(images.from_pretrained(name, **at), config, max_pixels)
            self.chat_tokenizer = ChatTokenizer(self.tokenizer, self.vision.mark)
            self._described = described | {"processor_class": class_name}
        self._unchanged_files = {
            file: cached_file(name, file, _raise_exceptions_for_missing_entries=False, **at)
            for file in (_VIDEO_FILE, *(_IMAGE_FILES if processor else ()))
        }

    @property
    def coordinates(self) -> dict[str, Any]:
        return {"convention": self.vision.convention.name, "max_pixels": self.vision.max_pixels}

    def pixels(self, image: SampleImage) -> torch.Tensor:
        rgb, name = read_image(image.path, image.hash), image.hash or image.path
        # Taken here, since recording what a run has learned must not decode every image a second time.
        self.perceptual_hashes[name] = perceptual_hash(rgb)
        self.perceptual_hashes.move_to_end(name)
        if len(self.perceptual_hashes) > _REMEMBERED_IMAGES:
            self.perceptual_hashes.popitem(last=False)
        return self.vision.pixels(rgb, image)

    def sample(self, id: str, tokens: np.ndarray, learned: np.ndarray, images: Sequence[SampleImage]) -> Sample:
        if isinstance(self.vision, ProcessorVision):
            images = self.vision.together(images)
            if sum(image.tokens for image in images) != np.count_nonzero(tokens == self.vision.image_token):
                raise Unfit("The model's processor resizes images by their number, so a document can have only one.")
        return Sample(id, tokens, learned, self.vision.positions(tokens, images), tuple(images))

    def conversation(self, id: str, conversation: Conversation, images: Sequence[SampleImage]) -> Sample:
        vision = self.vision
        spelled = (
            vision.placeholders(images) if isinstance(vision, ProcessorVision) else map(vision.placeholder, images)
        )
        tokens, labels = self.chat_tokenizer.tokenize(self.chat_tokenizer.conversation(conversation, spelled))
        by_label = [0.0, *(message.weight for message in conversation.messages)]
        weights = np.array(by_label)[labels]
        sample = self.sample(id, tokens, weights > 0, images)
        return sample if set(by_label) <= {0, 1} else sample._replace(weights=weights)

    def save(self, folder: str) -> None:
        self.tokenizer.save_pretrained(folder)
        for name, file in self._unchanged_files.items():
            if file:
                shutil.copyfile(file, Path(folder, name))
        if isinstance(self.vision, ProcessorVision):
            return
        images = self.vision.processor.to_dict() | self.vision.limits
        for older_name in ("min_pixels", "max_pixels"):  # they would win over `size`
            images.pop(older_name, None)
        images["processor_class"] = self._described["processor_class"]
        # Newer loaders look in the second file first.
        described = self._described | ({"image_processor": images} if "image_processor" in self._described else {})
        for name, content in zip(_IMAGE_FILES, (images, described), strict=True):
            Path(folder, name).write_text(json.dumps(content, indent=2, sort_keys=True))
