"""What differs between the models that jori trains: where their parts are, and how images become features."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from jori.infra.errors import UserError
from jori.schemas.train import TrainSettings
from jori.tasks.training import layers, linear_attention
from jori.tasks.training.layers import Halves, Rotation, run_layer
from jori.tasks.training.packs import SampleImage

Shown = Sequence[tuple[SampleImage, Tensor]]


class Qwen:
    halves, position_axes = layers.QWEN_VISION, 3

    def __init__(self, model: Any) -> None:
        self.text, self.tower, self.config = model.model.language_model, model.model.visual, model.config.vision_config
        self.blocks: nn.ModuleList = self.tower.blocks
        self.projectors = [self.tower.merger, *getattr(self.tower, "deepstack_merger_list", ())]
        side = self.config.spatial_merge_size
        self.patches_a_token, self.smallest = side**2, SampleImage("", 1, (side, side))

    def rotation(self, hidden: Tensor, positions: Tensor) -> Rotation:
        return self.text.rotary_emb(hidden, positions[:, None])

    def blank(self, image: SampleImage) -> Tensor:
        width = self.config.in_channels * self.config.temporal_patch_size * self.config.patch_size**2
        return torch.zeros(image.grid[0] * image.grid[1], width)

    def features(self, shown: Shown) -> list[Tensor]:
        """For the input, and then for each of the first layers that deepstack adds to."""
        pixels = torch.cat([tensor for _, tensor in shown])
        grids = torch.tensor([(1, *image.grid) for image, _ in shown], device=pixels.device)
        seen = self.tower(pixels, grid_thw=grids)
        return [seen.pooler_output, *(getattr(seen, "deepstack_features", None) or ())]

    def take_over(self, halves: Halves) -> None:
        def forward(block: Any, hidden: Tensor, cu_seqlens: Tensor, position_embeddings: Any, **_: Any) -> Tensor:
            return run_layer(halves, block, hidden, position_embeddings, cu_seqlens.diff().tolist())

        for block in self.blocks:
            block.forward = partial(forward, block)
        # They take little time, and would keep three times their input.
        for projector in self.projectors:
            projector.forward = partial(checkpoint, projector.forward, use_reentrant=False, preserve_rng_state=False)
        # Its patches do not overlap, so it is a matrix product. cuDNN would make a plan for each new number of them.
        convolution = self.tower.patch_embed.proj
        self.tower.patch_embed.forward = lambda patches: linear(
            patches, convolution.weight.flatten(1), convolution.bias
        )


class SmolVlm:
    halves, position_axes = layers.SIGLIP, 1

    def __init__(self, model: Any) -> None:
        self.text, self.tower, self.config = (
            model.model.text_model,
            model.model.vision_model,
            model.config.vision_config,
        )
        self.blocks: nn.ModuleList = self.tower.encoder.layers
        self.projectors = [model.model.connector]
        self.patches_a_token, self.smallest = model.config.scale_factor**2, SampleImage("", 1, (0, 0))
        self._token_side = self.config.patch_size * model.config.scale_factor

    def rotation(self, hidden: Tensor, positions: Tensor) -> Rotation:
        return self.text.rotary_emb(hidden, positions)

    def blank(self, image: SampleImage) -> Tensor:
        side = self._token_side if image is self.smallest else self.config.image_size
        return torch.zeros(image.tokens // (side // self._token_side) ** 2, 3, side, side)

    def features(self, shown: Shown) -> list[Tensor]:
        tiles = torch.cat([tensor for _, tensor in shown])
        return [self.projectors[0](self.tower(pixel_values=tiles).last_hidden_state).flatten(0, 1)]

    def take_over(self, halves: Halves) -> None:
        def forward(block: Any, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
            # A lone tile leaves the convolution transposed, and would stay so through all layers.
            patches = hidden.flatten(0, 1).contiguous()
            output = run_layer(halves, block, patches, None, [hidden.shape[1]] * len(hidden))
            return output.view_as(hidden).clone()  # FSDP does not take a view for a layer's output

        for block in self.blocks:
            block.forward = partial(forward, block)


class Plain:
    """Any other model. It keeps its own forward pass, so only its parts need finding."""

    position_axes = 1

    def __init__(self, model: Any) -> None:
        decoder, tower = model.get_decoder(), model.get_encoder("image")
        self.tower = nn.Module() if tower in (model, model.base_model) else tower
        in_tower = set(self.tower.modules())
        stacks = [
            module for module in decoder.modules() if isinstance(module, nn.ModuleList) and module not in in_tower
        ]
        if not stacks or not hasattr(model, "lm_head"):
            raise UserError(
                f"jori cannot find the layers and the head of a model of the type {model.config.model_type}."
            )
        largest = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
        self.text = SimpleNamespace(layers=largest, embed_tokens=model.get_input_embeddings())
        self.blocks = [
            module for module in self.tower.modules() if isinstance(module, transformers.GradientCheckpointingLayer)
        ]
        seeing = set(self.tower.parameters())
        language = {*decoder.parameters(), *model.lm_head.parameters(), *self.text.embed_tokens.parameters()} - seeing
        named = {
            name: weight
            for name, weight in model.named_parameters()
            if weight not in language and not self.is_unused(name)
        }
        self.for_images = list(named)  # by name, since sharding replaces the weights
        between = nn.ParameterList(weight for weight in named.values() if weight not in seeing)
        self.projectors = [between, *(child for name, child in self.tower.named_children() if "merger" in name)]

    @staticmethod
    def is_unused(weight_name: str) -> bool:
        return "audio" in weight_name


Family = Qwen | SmolVlm
_FAMILIES: dict[str, type[Family]] = {"idefics3": SmolVlm, "smolvlm": SmolVlm}
_FAMILIES |= dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen)


def text_widths(config: Any) -> tuple[int, int]:
    """Of a language layer's attention and feed-forward part, as a dense layer with as many activations has them."""
    heads = config.num_attention_heads
    attention = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    if chosen := getattr(config, "num_experts_per_tok", 0):
        # Each chosen expert also has a copy of its input and of its output.
        inner = chosen * (config.moe_intermediate_size + config.hidden_size // 2)
        inner += getattr(config, "shared_expert_intermediate_size", 0)
    else:
        inner = config.intermediate_size
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        # The gate doubles the attention's output. The delta rule keeps its operands and its chunks' states.
        values = config.linear_num_value_heads * config.linear_value_head_dim
        attention, inner = 2 * attention, inner + values * (2 if linear_attention.fused_kernel() else 10)
    return attention, inner


def family_of(config: Any) -> type[Family | Plain]:
    """Refuses a model that neither path can train."""
    kind = config.model_type
    if kind in _FAMILIES and not getattr(config.get_text_config(), "use_sliding_window", False):
        return _FAMILIES[kind]
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UserError(
            f"jori trains the image-text models that transformers loads, and not a model of the type {kind}."
        )
    if config.is_encoder_decoder or getattr(config, "image_token_id", None) is None:
        raise UserError(
            f"jori cannot train a model of the type {kind}: it is not a decoder that takes images as tokens."
        )
    return Plain


def check_path(config: Any, settings: TrainSettings) -> None:
    if family_of(config) is Plain and settings.parallel.sequence > 1:
        raise UserError(
            f"A model of the type {config.model_type} trains on the plain path, which has no sequence parallelism. "
            "Set parallel.sequence=1, or train a Qwen3.5, Qwen3-VL, Qwen2.5-VL or SmolVLM."
        )
