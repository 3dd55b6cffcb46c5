"""Samples replies in process, from a whole copy of the weights. A prompt is read once for all its replies."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from jori.infra.runner import batches
from jori.tasks.training import cpu
from jori.tasks.training.attention import attend
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.families import family_of
from jori.tasks.training.job import Job
from jori.tasks.training.layers import TEXT
from jori.tasks.training.learner import Learner
from jori.tasks.training.models import load_weights, merged_weights, own_weights
from jori.tasks.training.packs import Sample, UnreadableImage


class Asked(NamedTuple):
    prompt: Sample
    seed: tuple[int, ...]


class Reply(NamedTuple):
    tokens: np.ndarray  # with the one that ended it
    ended: bool
    log_probs: np.ndarray | None = None


class _Read(NamedTuple):
    """A prompt after all layers."""

    last: Tensor
    keys_and_values: list[Tensor]  # a layer's are [2, heads, tokens, width]
    position: int  # of the next token


def end_tokens(learner: Learner, encoder: Encoder) -> set[int]:
    named = learner.model.generation_config.eos_token_id
    return {encoder.speller.end_of_answer, *([] if named is None else np.atleast_1d(named).tolist())}


def as_reply(tokens: Sequence[int], ends: Collection[int], image_token: int) -> Reply:
    """An image token would stand for no image, so a reply breaks off before it."""
    own = np.array(tokens[: tokens.index(image_token)] if image_token in tokens else tokens, np.int64)
    return Reply(own, len(own) > 0 and int(own[-1]) in ends)


class LocalSampler:
    def __init__(self, job: Job, learner: Learner, encoder: Encoder) -> None:
        self._learner, self._encoder, self._settings = learner, encoder, job.settings.grpo
        self._model = model = load_weights(job.model).requires_grad_(False).eval()
        for weight in model.parameters():  # the buffers of the rotations stay in float32
            weight.data = weight.data.to(learner.dtype, copy=True)
        self._device, self._family = learner.mesh.device, family_of(model.config)(model.to(learner.mesh.device))
        if self._device.type == "cpu":
            cpu.speed_up(model)
        self._ends, self.held_bytes = end_tokens(learner, encoder), sum(one.nbytes for one in model.parameters())

    @torch.no_grad()
    def update(self) -> None:
        changing = [one for one in own_weights(self._learner) if one[1].requires_grad or ".base_layer." in one[0]]
        for name, weight in merged_weights(self._learner, changing):
            self._model.get_parameter(name).copy_(weight)

    @torch.no_grad()
    def sample(self, asked: Sequence[Asked], count: int, temperature: float) -> list[list[Reply]]:
        groups: list[list[Reply]] = []
        for batch in batches(asked, lambda _: count, self._settings.at_once):
            reads = [self._read(one.prompt) for one in batch]
            readable = [(read, one.seed) for one, read in zip(batch, reads, strict=True) if read]
            rows = [read for read, _ in readable for _ in range(count)]
            dice = [np.random.default_rng([number, *seed]) for _, seed in readable for number in range(count)]
            replies = iter(self._continue(rows, dice, temperature) if rows else ())
            groups += [[next(replies) for _ in range(count)] if read else [] for read in reads]
        return groups

    def _read(self, prompt: Sample) -> _Read | None:
        text, tokens = self._family.text, torch.from_numpy(prompt.tokens).to(self._device)
        hidden, slots = text.embed_tokens(tokens), torch.where(tokens == self._model.config.image_token_id)[0]
        try:
            shown = [(image, self._encoder.pixels(image).to(hidden)) for image in prompt.images]
        except UnreadableImage:
            return None
        features, stored = self._family.features(shown) if shown else [], []
        if features:
            hidden = hidden.index_copy(0, slots, features.pop(0))
        rotation = self._family.rotation(hidden, torch.from_numpy(prompt.positions).to(self._device))
        for layer in text.layers:
            query, key, value = TEXT.before(layer, hidden, rotation)
            stored.append(torch.stack([key, value]).transpose(1, 2))
            hidden = TEXT.after(layer, hidden, attend([len(tokens)], True, query, key, value))
            if features:
                hidden = hidden.index_add(0, slots, features.pop(0))
        return _Read(hidden[-1], stored, int(prompt.positions.max()) + 1)

    def _continue(self, reads: Sequence[_Read], dice: Sequence[np.random.Generator], temperature: float) -> list[Reply]:
        text, most, image_token = self._family.text, self._settings.max_tokens, self._model.config.image_token_id
        lengths = [read.keys_and_values[0].shape[2] for read in reads]
        start, (_, heads, _, width) = max(lengths), reads[0].keys_and_values[0].shape
        hidden = torch.stack([read.last for read in reads])
        # The prompts end at one place, so that every row's next token goes to the same.
        caches = [hidden.new_zeros(2, len(reads), heads, start + most, width) for _ in text.layers]
        for row, (read, length) in enumerate(zip(reads, lengths, strict=True)):
            for cache, stored in zip(caches, read.keys_and_values, strict=True):
                cache[:, row, :, start - length : start] = stored
        seen = (torch.arange(start + most) >= start - torch.tensor(lengths)[:, None]).to(self._device)[:, None, None]
        positions = torch.tensor([read.position for read in reads], device=self._device)
        said: list[list[int]] = [[] for _ in reads]
        rows, stops = list(range(len(reads))), {*self._ends, image_token}

        for end in range(start + 1, start + most + 1):
            tokens = _draw(self._model.lm_head(text.norm(hidden)), [dice[row].random() for row in rows], temperature)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                if not said[row] or said[row][-1] not in stops:
                    said[row].append(token)
            going = [place for place, row in enumerate(rows) if said[row][-1] not in stops]
            if not going or end == start + most:
                break
            if len(going) <= 0.75 * len(rows):  # worth copying the caches for
                rows, tokens, seen, positions = (
                    [rows[one] for one in going],
                    tokens[going],
                    seen[going],
                    positions[going],
                )
                for number, cache in enumerate(caches):
                    caches[number] = cache[:, going]
            hidden = text.embed_tokens(tokens)
            rotation = self._family.rotation(hidden, positions.expand(self._family.position_axes, -1))
            for layer, cache in zip(text.layers, caches, strict=True):
                query, cache[0, :, :, end - 1], cache[1, :, :, end - 1] = TEXT.before(layer, hidden, rotation)
                # The queries that share a key-value head go as its sequence, so that nothing is repeated.
                shared = query.unflatten(1, (heads, -1))
                attended = scaled_dot_product_attention(
                    shared, cache[0, :, :, :end], cache[1, :, :, :end], seen[..., :end]
                )
                hidden = TEXT.after(layer, hidden, attended.flatten(1, 2))
            positions = positions + 1
        return [as_reply(tokens, self._ends, image_token) for tokens in said]


def _draw(logits: Tensor, dice: Sequence[float], temperature: float) -> Tensor:
    """Each reply has dice of its own, so it does not depend on what it is sampled beside."""
    if not temperature:
        return logits.argmax(-1)
    shares = (logits.float() / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(shares, shares.new_tensor(dice)[:, None] * shares[:, -1:], right=True)
    return drawn[:, 0].clamp(max=logits.shape[1] - 1)
