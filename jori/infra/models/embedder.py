"""Compares texts with a sentence-transformers model, run on transformers alone. It needs the extra `all`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
import torch
import transformers
from transformers.utils import cached_file

from jori.infra.models.loading import Options, load

_BATCH_SIZE = 64
# From one text's tokens × features. Only the direction counts, so a scaled mean is the mean.
_POOLINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cls": lambda tokens: tokens[0],
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len": lambda tokens: tokens.mean(0),
    "max": lambda tokens: tokens.amax(0),
    "lasttoken": lambda tokens: tokens[-1],
}


class Embedder:
    def __init__(self, name: str, revision: str | None) -> None:
        (self._tokenizer, self._pool), self._model = load(name, revision, _from_pretrained)

    @torch.inference_mode()
    def similarities(self, texts: list[str]) -> list[list[float]]:
        """The cosine of each text with each."""
        if not texts:
            return []
        pooled = []
        for first in range(0, len(texts), _BATCH_SIZE):
            batch = texts[first : first + _BATCH_SIZE]
            inputs = self._tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(self._model.device)
            states = self._model(**inputs).last_hidden_state
            pooled += [self._pool(row[mask.bool()]) for row, mask in zip(states, inputs["attention_mask"], strict=True)]
        directions = torch.nn.functional.normalize(torch.stack(pooled).double())
        return [[round(cosine, 4) for cosine in row] for row in (directions @ directions.T).tolist()]


def _from_pretrained(name: str, options: Options) -> tuple[Any, Any]:
    def described(file: str) -> Any:
        try:
            return orjson.loads(Path(str(cached_file(name, file, **options))).read_bytes())
        except OSError:
            raise ValueError(f"it has no {file}, which a sentence-transformers model has") from None

    config = transformers.AutoConfig.from_pretrained(name, **options)
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in described("modules.json")}
    if folders.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
        raise ValueError(f"its modules are {', '.join(folders)}, and jori runs only Transformer, Pooling and Normalize")
    pool = _pooling(described(f"{folders['Pooling']}/config.json"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    max_length = described("sentence_bert_config.json").get("max_seq_length")
    tokenizer.model_max_length = max_length or tokenizer.model_max_length
    model = transformers.AutoModel.from_pretrained(name, config=config, dtype=torch.float32, **options)
    return (tokenizer, pool), model


def _pooling(settings: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Newer files name the mode, and older ones have a flag for each."""
    flags = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if on and key.startswith("pooling_mode_")
    ]
    mode = str(settings.get("pooling_mode") or " and ".join(flags)).removesuffix("_tokens").removesuffix("_token")
    if mode not in _POOLINGS:
        raise ValueError(f"it pools by {mode}, which jori does not")
    return _POOLINGS[mode]
