"""Images for a model on the plain path, through its own transformers processor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from jori.infra.errors import UserError, describe
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.training.data.images import ImageInfo
from jori.tasks.training.packs import Sample, SampleImage, Unfit

Size = tuple[int, int]  # width and height
_REMEMBERED_SIZES = 4096
_PROBES = (SampleImage("", 0, (240, 320)), SampleImage("", 0, (500, 200)))
_QUESTION = "What is this?"


class ProcessorVision:
    """A SampleImage's grid is the height and width at which the processor is given the image."""

    convention, resample = Convention("0-1"), Image.Resampling.BICUBIC

    def __init__(self, processor: Any, config: Any, max_pixels: int | None) -> None:
        self.processor, self.max_pixels, self.limits = processor, max_pixels, dict[str, Any]()
        self.image_token, self._kind = config.image_token_id, config.model_type
        self._spelled = functools.lru_cache(_REMEMBERED_SIZES)(self._spell)
        self._slot = processor.tokenizer.convert_ids_to_tokens(self.image_token)
        self._separator = processor.tokenizer.eos_token
        processor.tokenizer.pad_token = processor.tokenizer.pad_token or self._separator
        try:
            self.mark = self._find_mark()
            probed = self._process([self.mark + _QUESTION], [[blank(_PROBES[0])]])
            sizes = tuple(image.grid for image in _PROBES)
            # LLaVA-OneVision cuts an image into tiles only if it is its sample's only one.
            self._spells_alone = self._spelled(sizes) == [self._spelled((size,))[0] for size in sizes]
        except Exception as error:  # whatever a processor raises when it wants other inputs
            raise self.refusal(f"its processor does not take a chat with images. {describe(error)}") from None
        tokens = probed["input_ids"]
        if self.image_token not in tokens or "cross_attention_mask" in probed:
            raise self.refusal("its images do not enter as tokens in the text.")
        # Inputs such as token_type_ids, as the tokens that have another value than 0 there.
        self._per_token = {
            name: {token: value for token, value in zip(tokens[0].tolist(), values[0].tolist(), strict=True) if value}
            for name, values in probed.items()
            if name not in ("input_ids", "attention_mask") and getattr(values, "shape", ())[-2:] == tokens.shape
        }
        self.markup_tokens = {self._slot, processor.image_token}

    def refusal(self, why: str) -> UserError:
        return UserError(f"jori cannot train a model of the type {self._kind}: {why}")

    def _prompt(self, images: int) -> str:
        content = [*[{"type": "image"}] * images, {"type": "text", "text": _QUESTION}]
        messages = [{"role": "user", "content": content}]
        return self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def _find_mark(self) -> str:
        """All that the chat template writes for one more image, if that is the same for every image."""
        one, two, token = self._prompt(1), self._prompt(2), self.processor.image_token
        alike = next((place for place, pair in enumerate(zip(one, two, strict=False)) if pair[0] != pair[1]), 0)
        added = two[alike:][: len(two) - len(one)].strip()
        return added if token in added and (one.count(added), two.count(added)) == (1, 2) else token

    def _process(self, texts: list[str], images: list[list[Image.Image]], special: bool = False) -> dict[str, Any]:
        # Always with padding, since threads share the tokenizer, which cannot change that while it is in use.
        options = {"padding": True, "return_tensors": "pt", "add_special_tokens": special}
        return dict(self.processor(text=texts, images=images, **options))

    def _spell(self, grids: tuple[tuple[int, int], ...]) -> list[str]:
        """The tokens for each of a sample's images, as text. They depend only on the sizes, so blanks stand in."""
        blanks = [blank(SampleImage("", 0, grid)) for grid in grids]
        try:
            tokens = self._process([self._separator.join([self.mark] * len(grids))], [blanks])["input_ids"][0]
        except (ValueError, ZeroDivisionError) as error:
            sizes = ", ".join(f"{width}×{height}" for height, width in grids)
            raise Unfit(f"The model's processor refuses images of {sizes} pixels: {error}") from None
        spelled = self.processor.tokenizer.backend_tokenizer.decode(tokens.tolist(), skip_special_tokens=False)
        return spelled.split(self._separator)

    def check(self, sample_of: Callable[[list[str | None], Sequence[SampleImage]], Sample]) -> None:
        """Refuses a model whose processor makes other inputs of a prompt than jori does.

        `sample_of` makes a Sample of a user's turn, from its parts and its images.
        """
        prompt, start = self._prompt(len(_PROBES)), self.processor.tokenizer.bos_token
        blanks = list(map(blank, _PROBES))
        ours = self.inputs([sample_of([*[None] * len(_PROBES), _QUESTION], _PROBES)], [blanks])
        theirs = self._process([prompt], [blanks], not (start and prompt.startswith(start)))
        for name in ("input_ids", *self._per_token):
            if ours[name].tolist() != theirs[name].tolist():
                raise self.refusal(f"its processor builds {name} in a way that jori cannot reproduce.")

    def frame(self, width: int, height: int) -> Size:
        scale = min(math.sqrt((self.max_pixels or math.inf) / (width * height)), 1)
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def use(self, image: ImageInfo) -> SampleImage:
        unsized = SampleImage(image.path, 0, self.frame(image.width, image.height)[::-1], image.hash)
        return self.together([unsized])[0]

    def placeholder(self, image: SampleImage) -> str:
        return self._spelled((image.grid,))[0]

    def placeholders(self, images: Sequence[SampleImage]) -> list[str]:
        if self._spells_alone or not images:
            return list(map(self.placeholder, images))
        return self._spelled(tuple(image.grid for image in images))

    def together(self, images: Sequence[SampleImage]) -> list[SampleImage]:
        """With the tokens that they take as the images of one sample."""
        spelled = zip(images, self.placeholders(images), strict=True)
        return [image._replace(tokens=text.count(self._slot)) for image, text in spelled]

    def positions(self, tokens: np.ndarray, images: Sequence[SampleImage]) -> np.ndarray:
        """The model works out its own."""
        return np.arange(len(tokens))[None]

    def pixels(self, rgb: Image.Image, image: SampleImage) -> torch.Tensor:
        """Bytes, as [height, width, 3]. The processor takes a sample's images together."""
        return torch.from_numpy(np.array(rgb.resize(image.grid[::-1], self.resample)))

    def inputs(self, samples: Sequence[Sample], images: Sequence[list[Image.Image]]) -> dict[str, Any]:
        """The model's arguments for a batch. It is padded on the right, where no token of a sample looks."""
        shown = [own for own in images if own]
        inputs = self._process([self.mark * len(own) for own in shown], shown) if shown else {}
        tokens = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(sample.tokens) for sample in samples], True)
        return inputs | self.text_inputs(tokens)

    def text_inputs(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        for name, values in self._per_token.items():
            inputs[name] = torch.zeros_like(tokens)
            for token, value in values.items():
                inputs[name][tokens == token] = value
        return inputs


def blank(image: SampleImage) -> Image.Image:
    return Image.new("RGB", image.grid[::-1])
