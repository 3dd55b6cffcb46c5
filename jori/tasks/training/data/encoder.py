"""A model's tokenizer, chat template and image rules. Qwen's own processor classes would need torchvision."""

import json
import shutil
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.utils import cached_file

from jori.infra.errors import UserError
from jori.infra.models.loading import Options, cached_first
from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.conversation import Conversation
from jori.tasks.training.data.images import perceptual_hash, read_image
from jori.tasks.training.data.text import Speller
from jori.tasks.training.data.vision import QwenVision, SmolVision
from jori.tasks.training.families import family_of
from jori.tasks.training.job import ModelFiles
from jori.tasks.training.models import local_folder_or_name
from jori.tasks.training.packs import ImageUse, Sample

_KINDS: dict[str, tuple[type[QwenVision | SmolVision], Any, str]] = {
    "qwen3_vl": (QwenVision, Qwen2VLImageProcessorPil, "Qwen3VLProcessor"),
    "qwen2_5_vl": (QwenVision, Qwen2VLImageProcessorPil, "Qwen2_5_VLProcessor"),
    "idefics3": (SmolVision, Idefics3ImageProcessorPil, "Idefics3Processor"),
    "smolvlm": (SmolVision, SmolVLMImageProcessorPil, "SmolVLMProcessor"),
}
_REMEMBERED_IMAGES = 1 << 17
_VIDEO_FILE = "video_preprocessor_config.json"


class Encoder:
    def __init__(self, model: ModelFiles, settings: TrainSettings) -> None:
        self.perceptual_hashes = OrderedDict[str, int]()  # of the images loaded lately, by hash or path
        folder = local_folder_or_name(model, weights=False)
        cached_first(folder, model.revision, partial(self._load, settings.images.max_pixels))

    def _load(self, max_pixels: int | None, name: str, at: Options) -> None:
        config = transformers.AutoConfig.from_pretrained(name, **at)
        family_of(config)  # refuses any other
        self.context_length: int = config.get_text_config().max_position_embeddings
        vision, images, processor_class = _KINDS[config.model_type]
        self.vision = vision(images.from_pretrained(name, **at), config, max_pixels)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **at)

        described, extra = transformers.ProcessorMixin.get_processor_dict(name, **at)
        template = described.pop("chat_template", None) or extra.get("chat_template") or self.tokenizer.chat_template
        if not (template := template.get("default") if isinstance(template, dict) else template):
            raise UserError(f"{name} has no chat template. Train an instruct model, or add chat_template.jinja.")
        self.tokenizer.chat_template = template
        self.speller = Speller(self.tokenizer, self.vision.mark)
        self._described = described | {"processor_class": processor_class}
        self._video_file = cached_file(name, _VIDEO_FILE, _raise_exceptions_for_missing_entries=False, **at)

    @property
    def coordinates(self) -> dict[str, Any]:
        return {"convention": self.vision.convention.name, "max_pixels": self.vision.max_pixels}

    def pixels(self, image: ImageUse) -> torch.Tensor:
        rgb, name = read_image(image.path, image.hash), image.hash or image.path
        # Taken here, since recording what a run has learned must not decode every image a second time.
        self.perceptual_hashes[name] = perceptual_hash(rgb)
        self.perceptual_hashes.move_to_end(name)
        if len(self.perceptual_hashes) > _REMEMBERED_IMAGES:
            self.perceptual_hashes.popitem(last=False)
        return self.vision.pixels(rgb, image)

    def sample(self, id: str, tokens: np.ndarray, learned: np.ndarray, images: Sequence[ImageUse]) -> Sample:
        return Sample(id, tokens, learned, self.vision.positions(tokens, images), tuple(images))

    def conversation(self, id: str, conversation: Conversation, images: Sequence[ImageUse]) -> Sample:
        tokens, labels = self.speller.spell(self.speller.conversation(conversation, map(self.vision.spelled, images)))
        by_label = [0.0, *(message.weight for message in conversation.messages)]
        weights = np.array(by_label)[labels]
        sample = self.sample(id, tokens, weights > 0, images)
        return sample if set(by_label) <= {0, 1} else sample._replace(weights=weights)

    def save(self, folder: str) -> None:
        self.tokenizer.save_pretrained(folder)
        images = self.vision.processor.to_dict() | self.vision.limits
        for older_name in ("min_pixels", "max_pixels"):  # they would win over `size`
            images.pop(older_name, None)
        images["processor_class"] = self._described["processor_class"]
        # Newer loaders look in the second file first.
        described = self._described | ({"image_processor": images} if "image_processor" in self._described else {})
        for name, content in (("preprocessor_config.json", images), ("processor_config.json", described)):
            Path(folder, name).write_text(json.dumps(content, indent=2, sort_keys=True))
        if self._video_file:
            shutil.copyfile(self._video_file, Path(folder, _VIDEO_FILE))
