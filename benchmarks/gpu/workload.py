"""Qwen3-VL-4B's shape, the packs that it is measured on, and the FLOPs that they take."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from jori.tasks.training.learner import Learner
from jori.tasks.training.packs import Pack, Sample, SampleImage
from jori.tasks.training.step import LoadedPack, clip_gradients, load, measure, update

PATCH_VALUES = 3 * 2 * 16 * 16  # channels, frames, rows and columns
Samples = list[tuple[int, int]]  # the tokens and the images of each sample in a pack


class Shape(NamedTuple):
    """The defaults are Qwen3-VL-4B's."""

    layers: int = 36
    width: int = 2560
    mlp_width: int = 9728
    heads: int = 32
    key_value_heads: int = 8
    vocabulary: int = 151_936
    vision_layers: int = 24
    vision_width: int = 1024
    image_side: int = 64  # in patches: an image of 1,024 × 1,024 pixels gives 1,024 tokens

    @property
    def image_token(self) -> int:
        return self.vocabulary - 1

    def config(self) -> transformers.Qwen3VLConfig:
        rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        text = {"hidden_size": self.width, "intermediate_size": self.mlp_width, "num_hidden_layers": self.layers}
        text |= {"num_attention_heads": self.heads, "num_key_value_heads": self.key_value_heads, "head_dim": 128}
        text |= {"vocab_size": self.vocabulary, "rope_parameters": rope}
        depth, width = self.vision_layers, self.vision_width
        vision = {"hidden_size": width, "intermediate_size": 4 * width, "depth": depth, "num_heads": width // 64}
        vision |= {"patch_size": 16, "out_hidden_size": self.width, "num_position_embeddings": 2304}
        vision["deepstack_visual_indexes"] = sorted({max(depth * quarter // 4 - 1, 0) for quarter in (1, 2, 3)})
        return transformers.Qwen3VLConfig(
            text_config=text, vision_config=vision, image_token_id=self.image_token, tie_word_embeddings=True
        )

    def model(self, device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> Any:
        """With the same random weights each time."""
        torch.manual_seed(0)
        with torch.device(device):
            return transformers.AutoModelForImageTextToText.from_config(self.config(), dtype=dtype).train()

    def pack(self, samples: Samples) -> Pack:
        """Each sample has its images first, and all its text is learned."""
        rng, side, pack = np.random.default_rng(0), self.image_side, []
        image_tokens = side**2 // 4
        for number, (length, count) in enumerate(samples):
            tokens = rng.integers(0, self.image_token, length)
            for start in range(1, count * (image_tokens + 2), image_tokens + 2):
                tokens[start : start + image_tokens] = self.image_token
            # Images of one name would be encoded only once.
            images = tuple(SampleImage(f"{number}/{place}", image_tokens, (side, side)) for place in range(count))
            positions = np.tile(np.arange(length), (3, 1))
            pack.append(Sample(str(number), tokens, tokens != self.image_token, positions, images))
        return pack

    def pixels(self) -> torch.Tensor:
        """[patches, values] of one image."""
        return torch.randn(self.image_side**2, PATCH_VALUES, generator=torch.Generator().manual_seed(0))

    def loaded(self, learner: Learner, samples: Samples) -> LoadedPack:
        pixels = self.pixels().to(learner.dtype)
        with ThreadPoolExecutor(1) as threads:
            return load(learner, lambda _: pixels, threads, self.pack(samples))


FULL = Shape()
TINY = Shape(3, 64, 96, 2, 1, vocabulary=512, vision_layers=4, vision_width=64, image_side=8)
PACKS: dict[str, Samples] = {
    "32K": [(32_768, 30)],
    "32K packed": [(3200 + 256 * number, 3) for number in range(8)],
    "64K": [(65_536, 60)],
}
TINY_PACKS: dict[str, Samples] = {"32K": [(256, 2)], "32K packed": [(64, 1), (100, 0), (92, 2)], "64K": [(512, 4)]}


def train_step(learner: Learner, optimiser: torch.optim.Optimizer, batch: list[LoadedPack]) -> tuple[float, float]:
    """The loss and the gradient's norm. A rate of 0 takes the same work, and keeps the weights equal to the peer's."""
    totals = measure(learner, batch)
    norm = clip_gradients(learner)
    update(optimiser, 0)
    return totals.loss_sum / (totals.weight or 1), norm


def model_flops(model: Any, shape: Shape, samples: Samples) -> float:
    """Matrix products and attention, once forward and twice backward. What is recomputed does not count."""

    def matrices(*modules: torch.nn.Module) -> int:
        return sum(weight.numel() for module in modules for weight in module.parameters() if weight.ndim > 1)

    tower, image_patches = model.model.visual, shape.image_side**2
    tokens, patches = sum(length for length, _ in samples), image_patches * sum(images for _, images in samples)
    forward = 2 * matrices(model.model.language_model.layers) * tokens
    forward += 2 * matrices(model.lm_head) * (tokens - patches // 4)
    forward += 2 * shape.layers * shape.heads * 128 * sum(length**2 for length, _ in samples)  # causal, so half
    forward += 2 * matrices(tower.blocks) * patches
    forward += 4 * shape.vision_layers * shape.vision_width * patches * image_patches
    forward += 2 * matrices(tower.merger, tower.deepstack_merger_list) * patches // 4
    return 3 * forward
