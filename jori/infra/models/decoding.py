"""Decodes several replies of a transformers model together, each exactly as it would come out alone.

A prompt is prefilled by itself. Each later step has the same number of rows, however many are in use, so the matrix
products take the same path and round the same way. Attention runs per row, and each reply has its own random numbers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from llguidance import LLMatcher
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jori.schemas.models import EMBEDDED_BATCH

_ATTENTION = "jori_per_row"
# Language models whose only state is the keys and values of full attention.
_PLAIN_MODELS = ("llama", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text")


class Sampler:
    """Chooses one reply's tokens."""

    def __init__(
        self, temperature: float, top_p: float, repetition_penalty: float, seed: int | None, schema: LLMatcher | None
    ) -> None:
        self._is_greedy, self._schema, self._random = not temperature, schema, torch.Generator()
        self._random.manual_seed(self._random.seed() if seed is None else seed)
        self._penalty: Any = transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))
        self._temperature = max(temperature, 0.01)  # as in vLLM, lest the scores overflow
        self._top_p: Any = transformers.TopPLogitsWarper(top_p) if top_p < 1 else None

    def choose(self, earlier: Sequence[int], logits: Tensor) -> int:
        scores: Any = logits.float().cpu()[None]
        if self._penalty.penalty != 1:
            scores = self._penalty(torch.tensor([earlier]), scores)
        if self._schema:  # llguidance's own helper for torch needs a C++ compiler
            allowed = torch.frombuffer(bytearray(self._schema.compute_logit_bias()), dtype=torch.uint8)
            scores = scores.masked_fill(allowed[: scores.shape[1]] == 0, -math.inf)
        if self._is_greedy:
            token = int(scores.argmax())
        else:
            scores = scores / self._temperature
            scores = self._top_p(None, scores) if self._top_p else scores
            shares = scores[0].softmax(-1).cumsum(-1, dtype=torch.float64)
            drawn = torch.rand(1, generator=self._random, dtype=torch.float64) * shares[-1]
            token = int(torch.searchsorted(shares, drawn, right=True))
        if self._schema:
            self._schema.consume_token(token)
        return token


class State(NamedTuple):
    """Never changed in place, so that replies to one prompt can share its prefill."""

    logits: Tensor  # of the next token
    position: int
    layers: list[tuple[Tensor, Tensor]]  # keys and values, [1, heads, tokens, width]


def can_batch(model: Any) -> bool:
    config = model.config.get_text_config()
    is_wrapped_plainly = config is model.config or model.config.model_type in ("idefics3", "smolvlm")
    is_known = config.model_type in _PLAIN_MODELS and (is_wrapped_plainly or config.model_type.endswith("_vl_text"))
    return is_known and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}


class Decoder:
    def __init__(self, model: Any) -> None:
        self._model, self._text = model, model.get_decoder()
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        self._text.config._attn_implementation = _ATTENTION

    def prefill(self, inputs: Any) -> State:
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        # In Qwen's models an image takes fewer positions than tokens.
        shift = int(self._model.model.rope_deltas) if "image_grid_thw" in inputs else 0
        layers = [(layer.keys, layer.values) for layer in output.cache.layers]
        return State(output.logits[0, -1], inputs["input_ids"].shape[1] + shift, layers)

    def step(self, states: Sequence[State], tokens: Sequence[int]) -> list[State]:
        def column(values: Sequence[int]) -> Tensor:
            return torch.tensor([*values, *[0] * (EMBEDDED_BATCH - len(values))], device=self._model.device)[:, None]

        rows, positions = [list(state.layers) for state in states], [state.position for state in states]
        output = self._text(input_ids=column(tokens), position_ids=column(positions), use_cache=False, rows=rows)
        logits = self._model.get_output_embeddings()(output.last_hidden_state[:, 0])
        return [State(logits[row], positions[row] + 1, layers) for row, layers in enumerate(rows)]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, rows: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    """Adds each row's new key and value to its list in `rows`."""
    if rows is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    # The queries that share a key-value head go as its sequence, so that nothing is repeated.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    attended = torch.zeros_like(grouped)
    for row, layers in enumerate(rows):
        keys, values = layers[module.layer_idx]
        keys, values = torch.cat([keys, key[row, None]], 2), torch.cat([values, value[row, None]], 2)
        layers[module.layer_idx] = keys, values
        attended[row] = scaled_dot_product_attention(grouped[row, None], keys, values, scale=options["scaling"])[0]
    return attended.reshape(len(query), 1, -1, query.shape[-1]), None
