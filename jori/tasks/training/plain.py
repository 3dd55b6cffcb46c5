"""The plain path: any image-text model runs its own forward pass, on padded batches, sharded by FSDP."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from jori.schemas.train import TrainSettings
from jori.tasks.training import memory
from jori.tasks.training.data.processor import ProcessorVision, blank
from jori.tasks.training.families import Plain
from jori.tasks.training.learner import Learner
from jori.tasks.training.loss import head_loss, log_probs, logits_at_once
from jori.tasks.training.mesh import Mesh, Slice
from jori.tasks.training.packs import Pack, SampleImage, UnreadableImage

if TYPE_CHECKING:
    from jori.tasks.training.data.encoder import Encoder

# Of the longest sample in its batch. Less would mean more padding; more would mean gathering the weights more often.
_SHORTEST_SHARE = 0.7


class Batch(NamedTuple):
    inputs: dict[str, Any]
    places: np.ndarray  # [rows, tokens]: where each token is in the pack, or -1 for padding


def make_learner(model: Any, encoder: "Encoder", settings: TrainSettings, mesh: Mesh, frozen: bool = False) -> Learner:
    if isinstance(encoder.vision, ProcessorVision):
        return PlainLearner(model, encoder.vision, settings, mesh, frozen)
    return Learner(model, settings, mesh, frozen)


def by_length(lengths: Sequence[int]) -> list[list[int]]:
    """The numbers of the samples in each batch."""
    groups: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        if not groups or lengths[number] < _SHORTEST_SHARE * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(number)
    return groups


def on_device(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
    }


def _recomputed(layer: Any, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if layer.recompute == "none" or not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False, preserve_rng_state=False)


class PlainLearner(Learner):
    """Each language layer is a unit of FSDP. The vision tower belongs to the outermost one, which is gathered once per
    pack, since how often a model calls its tower depends on the images."""

    def __init__(self, model: Any, vision: ProcessorVision, settings: TrainSettings, mesh: Mesh, frozen: bool) -> None:
        super().__init__(model, settings, mesh, frozen)
        self._vision = vision
        self.eval()

    def train(self, mode: bool = True) -> "PlainLearner":
        """No dropout, as on the packed path: DPO and GRPO compare one pass with another."""
        return super().train(False)

    def _take_over(self) -> None:
        self._head_is_linear: bool | None = None
        for layer in (*self.family.text.layers, *self.family.blocks):
            layer.forward = partial(_recomputed, layer, layer.forward)
            layer.recompute = "none" if self.settings.recompute == "none" else "full"

    def _choose_trained(self) -> None:
        super()._choose_trained()
        for name, weight in self.model.named_parameters():
            if Plain.is_unused(name):  # weight decay would wear it down
                weight.requires_grad_(False)

    @property
    def _trains_tower(self) -> bool:
        """As a unit of its own, which it never is."""
        return False

    def held_bytes(self) -> int:
        tower = [weight for weight in self.family.tower.parameters() if isinstance(weight, DTensor)]
        return super().held_bytes() + sum(8 * weight.numel() for weight in tower)

    def batches(
        self, pack: Pack, pixels_of: Callable[[SampleImage], Tensor], threads: Executor
    ) -> tuple[list[Batch], np.ndarray]:
        """And for each sample, whether it has an image that could not be read."""
        lengths, broken = np.array([len(sample.tokens) for sample in pack]), set()

        def load_image(image: SampleImage) -> Image.Image:
            try:
                return Image.fromarray(pixels_of(image).numpy())
            except UnreadableImage:
                broken.add(image)
                return blank(image)

        def batch(numbers: list[int]) -> Batch:
            samples, along = [pack[number] for number in numbers], np.arange(lengths[numbers[0]])
            inputs = self._vision.inputs(samples, [[images[image] for image in sample.images] for sample in samples])
            starts = (lengths.cumsum() - lengths)[numbers, None]
            return Batch(inputs, np.where(along < lengths[numbers, None], starts + along, -1))

        distinct = list(dict.fromkeys(image for sample in pack for image in sample.images))
        images = dict(zip(distinct, threads.map(load_image, distinct), strict=True))
        unreadable = np.array([not broken.isdisjoint(sample.images) for sample in pack], np.int32)
        return list(threads.map(batch, by_length(lengths.tolist()))), unreadable

    def forward(self, part: Slice, pixels: list[Any], weights: np.ndarray | None = None, heat: float = 1) -> Tensor:
        """`pixels` are the pack's batches."""
        device, tokens = self.mesh.device, torch.zeros(1, 2, dtype=torch.int64)
        filler = Batch(self._vision.text_inputs(tokens), np.full(tokens.shape, -1))
        if self._head_is_linear is None:
            self._head_is_linear = self._leaves_logits_alone(filler)
        # The ranks gather each layer's weights together, so all make as many passes.
        batches = pixels + [filler] * (self.mesh.most(len(pixels)) - len(pixels))
        learned = part.learned if weights is None else np.flatnonzero(weights)
        self._plan_batches(batches, len(learned))

        wanted = [np.isin(batch.places, learned) for batch in batches]
        tie = self._tie()
        with self.family.text.embed_tokens.register_forward_hook(lambda _, __, output: output + tie):
            results = [self._run(batch, mask) for batch, mask in zip(batches, wanted, strict=True)]
        order = np.concatenate([batch.places[mask] for batch, mask in zip(batches, wanted, strict=True)]).argsort()
        last, labels = (
            torch.cat(results)[torch.from_numpy(order).to(device)],
            torch.from_numpy(part.labels[learned]).to(device),
        )
        factors = None if weights is None else torch.from_numpy(weights[learned]).to(device, torch.float32)
        if not self._head_is_linear:
            logs = -nn.functional.cross_entropy(last.float() / heat, labels, reduction="none")
            return logs if factors is None else -(logs * factors).sum()
        head = self.model.lm_head.weight
        if factors is None:
            return log_probs(last / heat, head, labels, self._score)
        return head_loss(last, head, labels, factors, self._score)

    def _tie(self) -> Tensor | int:
        """A zero that depends on every trained weight of the tower and the projectors. Added to the embeddings, it
        makes a rank without images reduce the same gradients, and run the same layers backward, as the others."""
        if self.mesh.size == 1:
            return 0
        weights = map(self.model.get_parameter, self.family.for_images)
        return 0 * sum(weight.flatten()[0] for weight in weights if weight.requires_grad)

    def _run(self, batch: Batch, wanted: np.ndarray) -> Tensor:
        """For the wanted tokens, the head's input if the head is linear, and else the logits."""
        kept: list[Tensor] = []

        def select(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            if arguments[0].shape[:2] != wanted.shape:
                raise self._vision.refusal("its head does not see one position per token.")
            kept.append(arguments[0][tuple(torch.from_numpy(axis).to(self.mesh.device) for axis in wanted.nonzero())])
            return kept[0][None, :0] if self._head_is_linear else kept[0][None]

        with self.model.lm_head.register_forward_pre_hook(select):
            logits = self.model(**on_device(batch.inputs, self.mesh.device, self.dtype), use_cache=False).logits
        return kept[0] if self._head_is_linear else logits[0]

    @torch.no_grad()
    def _leaves_logits_alone(self, filler: Batch) -> bool:
        """Some models cap or scale their head's output. Their loss cannot be taken from the head a chunk at a time."""
        head = self.model.lm_head
        probe = torch.linspace(-50, 50, len(head.weight), dtype=self.dtype, device=self.mesh.device).expand(1, 2, -1)
        with head.register_forward_hook(lambda *_: probe.clone()):
            logits = self._run(filler, filler.places < 0)
        return type(head) is nn.Linear and head.bias is None and torch.equal(logits.to(probe), probe[0])

    def _plan_batches(self, batches: Sequence[Batch], learned: int) -> None:
        layers, (vocabulary, width) = self.family.text.layers, self.model.lm_head.weight.shape
        inner = sum(weight.numel() for weight in layers[0].parameters()) // (3 * width)
        token_bytes = self.dtype.itemsize * sum(batch.places.size for batch in batches)
        logits = 12 * logits_at_once(self.mesh.device) if self._head_is_linear else 20 * learned * vocabulary
        widths = memory.Widths(width, width, width, inner, is_gated=True)
        stacks = [memory.stack(layers, token_bytes, widths, copied=True, compiled=False)]
        # The tower recomputes whatever the room, and a quarter of that is left for it.
        memory.plan_recomputing(stacks, 3 * self.room // 4, 8 * vocabulary * width + logits, self.settings.recompute)
