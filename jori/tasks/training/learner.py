"""A transformers model that takes a slice of a pack and gives its share of the loss, sharded over the mesh."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from jori.infra.errors import UserError
from jori.infra.memory import keep_freed_memory
from jori.infra.models import cpu
from jori.schemas.train import TrainSettings
from jori.tasks.training import layers, linear_attention, memory
from jori.tasks.training.data.plan import DEFAULT_LENGTH
from jori.tasks.training.experts import Routing, hidden_of
from jori.tasks.training.families import family_of
from jori.tasks.training.loss import head_loss, log_probs, loss_and_gradient
from jori.tasks.training.mesh import Mesh, Slice, features_for_slots
from jori.tasks.training.working_copies import WorkingCopies

_MAX_BFLOAT16_PACKS = 64
_MIN_TOKENS_TO_COMPILE = 500_000
_MIN_WEIGHTS_TO_TUNE = 20_000_000  # on a CPU, a smaller model gains nothing from bfloat16 or working copies


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Learner(nn.Module):
    """Takes `model` over: its layers no longer run as transformers calls them."""

    def __init__(self, model: Any, settings: TrainSettings, mesh: Mesh, frozen: bool = False) -> None:
        super().__init__()
        self.model, self.mesh, self.settings = model, mesh, settings
        family: Any = family_of(model.config)(model)
        self.family = family
        if frozen:
            model.requires_grad_(False)
        else:
            self._choose_trained()
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self._tuned_for_cpu = mesh.device.type == "cpu" and model.num_parameters() >= _MIN_WEIGHTS_TO_TUNE
        self.precision = memory.choose_precision(settings, mesh, trained, self._tuned_for_cpu)
        if self.precision == "bfloat16" and settings.packs_a_step > _MAX_BFLOAT16_PACKS * mesh.data:
            raise UserError(
                f"Gradients in bfloat16 cannot add up over more than {_MAX_BFLOAT16_PACKS} packs a data group. "
                "Lower packs_a_step, use more GPUs, or set precision=mixed."
            )
        self.dtype = torch.float32 if self.precision == "float32" else torch.bfloat16
        self._trains_images = any(
            weight.requires_grad for part in (family.tower, *family.projectors) for weight in part.parameters()
        )

        self.compiling = compiling = self._compiling_pays() if settings.compile is None else settings.compile
        self._score = torch.compile(loss_and_gradient, dynamic=True) if compiling else loss_and_gradient
        self._take_over()

        if mesh.device.type == "cpu":
            keep_freed_memory()
            if compiling:
                cpu.tune_compiler()
            elif self.dtype == torch.float32:
                cpu.speed_up(model)

        room = memory.room(mesh)
        self._copies: WorkingCopies | None = None
        self._place()
        self.room = room - self.held_bytes()

    def _compiling_pays(self) -> bool:
        """On a CPU it takes half a minute and saves under a tenth. In float32 it would lose oneDNN's products."""
        if self.mesh.device.type == "cuda":
            return True
        settings = self.settings
        steps = sum(stage.steps or settings.steps for stage in settings.stages) or settings.steps
        is_long = steps * settings.packs_a_step * (settings.max_length or DEFAULT_LENGTH) >= _MIN_TOKENS_TO_COMPILE
        return self._tuned_for_cpu and self.dtype == torch.bfloat16 and is_long and cpu.can_compile()

    def _take_over(self) -> None:
        family, mesh, compiling = self.family, self.mesh, self.compiling
        family.take_over(family.halves.compiled() if compiling else family.halves)
        text = layers.TEXT.compiled() if compiling else layers.TEXT
        linear = linear_attention.Parts().compiled() if compiling else linear_attention.Parts()
        for layer in family.text.layers:
            if linear_attention.is_linear(layer):
                layer.forward = partial(linear_attention.run_layer, linear, layer, group=mesh.sequence_group)
            else:
                layer.forward = partial(layers.run_layer, text, layer, causal=True, group=mesh.sequence_group)

    def held_bytes(self) -> int:
        """A trained weight comes with its gradient and two moments; a sharded one is now and then gathered."""
        weight_bytes = sum(local(weight).nbytes * (4 if weight.requires_grad else 1) for weight in self.parameters())
        if self._copies:
            return weight_bytes + self._copies.extra_bytes
        outermost = {self.model.lm_head.weight, self.family.text.embed_tokens.weight}
        # A layer's gradient is also reduced in float32. The outermost weights' is only once the activations are gone.
        gathered = dict.fromkeys(outermost, 4) | dict.fromkeys(self.family.text.layers[:2].parameters(), 8)
        return weight_bytes + sum(
            size * weight.numel() for weight, size in gathered.items() if isinstance(weight, DTensor)
        )

    def _choose_trained(self) -> None:
        settings, family = self.settings, self.family
        self.model.requires_grad_("language" not in settings.freeze and not settings.lora.rank)
        if rank := settings.lora.rank:
            import peft

            inside = {id(module) for module in family.text.layers.modules() if isinstance(module, nn.Linear)}
            names = [name for name, module in self.model.named_modules() if id(module) in inside]
            torch.manual_seed(settings.seed)
            config = peft.LoraConfig(r=rank, lora_alpha=settings.lora.alpha or 2 * rank, target_modules=names)  # type: ignore[arg-type]
            peft.inject_adapter_in_model(config, self.model)
        # Under LoRA the tower stays as it is, or there would be little to save.
        family.tower.requires_grad_("vision" not in settings.freeze and not rank)
        for projector in family.projectors:
            projector.requires_grad_("projector" not in settings.freeze)
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise UserError("freeze leaves nothing to train.")

    def _place(self) -> None:
        """A layer at a time, so that no rank ever holds the whole model in float32."""
        master = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        sharded = self.mesh.size > 1 or master != self.dtype
        if sharded and self._tuned_for_cpu and (copies := WorkingCopies.of(self, self.mesh, self.dtype, master)):
            self._copies = copies
            self.register_forward_pre_hook(lambda *_: copies.gather())
            return
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self.mesh.device.type, (self.mesh.size,)),
            # The rotations stay in the precision that they were made in.
            "mp_policy": MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False),
        }
        # Every rank holds a frozen tower whole, so one without images need not call it.
        frozen = (
            set()
            if self._trains_tower
            else {weight for weight in self.family.tower.parameters() if not weight.requires_grad}
        )
        placed: set[int] = set()
        for unit in [*(self.family.blocks if self._trains_tower else ()), *self.family.text.layers, self]:
            for weight in unit.parameters():
                if id(weight) not in placed:
                    weight.data = weight.data.to(
                        self.mesh.device, master if weight.requires_grad else self.dtype, copy=True
                    )
            if sharded:
                fully_shard(unit, ignored_params=frozen, **options)
            placed |= set(map(id, unit.parameters()))
        for buffer in self.buffers():
            buffer.data = buffer.data.to(self.mesh.device)

    @property
    def _trains_tower(self) -> bool:
        return next(self.family.blocks.parameters()).requires_grad

    def forward(self, part: Slice, pixels: list[Tensor], weights: np.ndarray | None = None, heat: float = 1) -> Tensor:
        """The sum of the tokens' losses, each times its weight; or the learned ones' log-probabilities at `heat`."""
        text = self.family.text
        self.pack_bytes = memory.plan_pack(self, part)

        def here(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(values)).to(self.mesh.device, non_blocking=True)

        hidden, slots = text.embed_tokens(here(part.tokens)), here(part.slots)
        features = features_for_slots(self.mesh, part, self._features(part, pixels))
        if features:
            hidden = hidden.index_copy(0, slots, features.pop(0))
        rotation, routing = self.family.rotation(hidden, here(part.positions)), Routing()
        for layer in text.layers:
            output = layer(hidden, rotation, part.lengths)
            hidden, routing = hidden_of(output), routing.plus(output)
            if features:
                hidden = hidden.index_add(0, slots, features.pop(0))
        learned = part.learned if weights is None else np.flatnonzero(weights)
        last, head, labels = text.norm(hidden[here(learned)]), self.model.lm_head.weight, here(part.labels[learned])
        if weights is None:
            return log_probs(last / heat, head, labels, self._score)
        loss = head_loss(last, head, labels, here(weights[learned].astype(np.float32)), self._score)
        return routing.balanced(loss, text.config, self.mesh, part, weights)

    def release(self) -> None:
        """Without a backward pass, FSDP leaves the outermost weights gathered."""
        if self._copies:
            self._copies.release()
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _features(self, part: Slice, pixels: list[Tensor]) -> list[Tensor]:
        shown = [(image, tensor) for (_, image), tensor in zip(part.images, pixels, strict=True)]
        under_fsdp = self._trains_images and self.mesh.size > 1 and not self._copies
        if not shown and (under_fsdp or part.most_image_tokens):
            # The others would wait for ever for this rank's part in exchanging weights, features and gradients.
            shown = [(self.family.smallest, self.family.blank(self.family.smallest))]
        if not shown:
            return []
        # The replies to one prompt share its images.
        distinct = {
            image: tensor.to(self.mesh.device, self.dtype, non_blocking=True) for image, tensor in dict(shown).items()
        }
        for block in self.family.blocks:
            block.split_over = self.mesh.sequence_group if part.splits_images else None
        features = self.family.features(list(distinct.items()))
        if len(distinct) == len(shown):
            return features
        apart = [
            dict(zip(distinct, feature.split([image.tokens for image in distinct]), strict=True))
            for feature in features
        ]
        return [torch.cat([by_image[image] for image, _ in shown]) for by_image in apart]
