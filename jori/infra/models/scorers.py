"""Models that give an image a score: SigLIP or CLIP with a text, and image classifiers. They need the extra `all`."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers
from PIL.Image import Image

from jori.infra.errors import UserError
from jori.infra.models.loading import Options, cached_first

# An image's identity, and a function that decodes it to no less than a given shorter side.
Source = tuple[str, Callable[[int], Image]]
_DECODING_THREADS = 16
_SMALLEST_DECODE = 448  # twice what these models usually take, so that their own resizing still filters
_MAX_UNKNOWN_TOKENS = 0.2


class Pixels(NamedTuple):
    inputs: dict[str, torch.Tensor]  # each is distinct images × ...
    places: list[int]  # of each given image among the distinct ones


class _ImageModel:
    def __init__(self, name: str, revision: str | None, model_class: Any) -> None:
        def from_pretrained(name: str, options: Options) -> tuple[Any, Any]:
            model, loading = model_class.from_pretrained(name, output_loading_info=True, **options)
            if loading["missing_keys"]:  # transformers would fill them with random numbers
                raise ValueError(f"it has no weights for {min(loading['missing_keys'])}")
            return transformers.AutoImageProcessor.from_pretrained(name, **options), model

        self._processor, model = cached_first(name, revision, from_pretrained)
        on_gpu = torch.cuda.is_available()  # an actor sees only its own
        self._model = model.to("cuda" if on_gpu else "cpu", torch.float16 if on_gpu else torch.float32).eval()
        self._threads = ThreadPoolExecutor(min(_DECODING_THREADS, os.cpu_count() or 1))
        sizes = [side for side in dict(getattr(self._processor, "size", None) or {}).values() if isinstance(side, int)]
        self._side = max([_SMALLEST_DECODE, *sizes])

    def prepare(self, images: Sequence[Source]) -> Pixels:
        """Rows often share an image, which is then decoded and encoded once."""
        distinct = dict(images)
        prepared = list(self._threads.map(self._prepare_one, distinct.values()))
        inputs = {name: torch.cat([one[name] for one in prepared]).to(self._model.device) for name in prepared[0]}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        places = {identity: place for place, identity in enumerate(distinct)}
        return Pixels(inputs, [places[identity] for identity, _ in images])

    def _prepare_one(self, decode: Callable[[int], Image]) -> Any:
        return self._processor(images=[decode(self._side)], return_tensors="pt")


class ImageTextScorer(_ImageModel):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, revision, transformers.AutoModel)
        if not hasattr(self._model, "get_text_features"):
            raise UserError(f"The model {name} cannot match images with texts. Name one such as SigLIP or CLIP.")
        self._tokenizer = cached_first(
            name, revision, lambda name, options: transformers.AutoTokenizer.from_pretrained(name, **options)
        )

    @torch.inference_mode()
    def cosines(self, pixels: Pixels, texts: Sequence[str]) -> list[float | None]:
        """None for a text in a script that the model's tokenizer lacks. It reads only the start of a long text."""
        # SigLIP was trained on lower-case texts that were padded to its full length.
        length = self._model.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
        tokens = self._tokenizer([text.lower() for text in texts], **options).to(self._model.device)
        of_texts = self._model.get_text_features(**tokens).pooler_output.float()
        of_images = self._model.get_image_features(**pixels.inputs).pooler_output.float()[pixels.places]
        cosines = torch.cosine_similarity(of_texts, of_images).tolist()
        return [
            round(cosine, 4) if self._knows(ids) else None
            for cosine, ids in zip(cosines, tokens["input_ids"].tolist(), strict=True)
        ]

    def _knows(self, ids: list[int]) -> bool:
        tokenizer = self._tokenizer
        words = [id for id in ids if id not in (tokenizer.pad_token_id, tokenizer.eos_token_id)]
        return words.count(tokenizer.unk_token_id) <= _MAX_UNKNOWN_TOKENS * len(words)


class ImageClassifier(_ImageModel):
    def __init__(self, name: str, revision: str | None, labels: Sequence[str]) -> None:
        super().__init__(name, revision, transformers.AutoModelForImageClassification)
        known = {index: str(label) for index, label in self._model.config.id2label.items()}
        wanted = {label.casefold() for label in labels}
        self._outputs = [index for index, label in known.items() if label.casefold() in wanted or len(known) == 1]
        if len(known) > 1 and (not labels or wanted - {label.casefold() for label in known.values()}):
            listed = ", ".join(map(repr, list(known.values())[:20])) + ", …" * (len(known) > 20)
            raise UserError(f"The labels of the classifier {name} must be among {listed}, and are {list(labels)}.")

    @torch.inference_mode()
    def scores(self, pixels: Pixels) -> list[float]:
        """The probability of any of the labels. A model with one output, as for aesthetics, gives that as it is."""
        logits = self._model(**pixels.inputs).logits.float()
        if logits.shape[1] == 1:
            scores = logits[:, 0]
        elif self._model.config.problem_type == "multi_label_classification":
            scores = logits[:, self._outputs].sigmoid().amax(1)
        else:
            scores = logits.softmax(1)[:, self._outputs].sum(1)
        return [round(score, 4) for score in scores[pixels.places].tolist()]
