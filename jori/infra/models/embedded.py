"""`url=embedded`: a transformers model that answers chat requests as vLLM would. It needs the extra `all`."""

import base64
import io
import math
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any, Literal

import llguidance.hf
import orjson
import torch
import transformers
import xxhash
from jinja2 import TemplateError
from llguidance import LLMatcher, LLTokenizer
from PIL import Image, ImageOps
from pydantic import AliasChoices, BaseModel, Field, ValidationError
from tokenizers import normalizers

from jori.infra import storage
from jori.infra.models import cpu, cpu_inference
from jori.infra.models.decoding import Decoder, Sampler, State, can_batch
from jori.infra.models.dialect import with_prefill
from jori.infra.models.loading import Options, check_weights, load, local_copy, not_finite, processor_class
from jori.infra.models.loops import is_looping
from jori.schemas.models import EMBEDDED_BATCH

# A tile takes about two seconds of one core. This is one page at 1,536 px, two at 1,024, or more at 512.
_CPU_TILES_PER_REQUEST = 10
_MAX_TILES_PER_SIDE = 4  # as in training
_CACHED_IMAGE_SETS = 32
_TOKENS_PER_LOOP_CHECK = 32
_STEPS_PER_CALL = 16  # then requests that came meanwhile can join
_TOKENS_PER_BATCH = 32_768  # of prompts and replies, which bounds the keys and values; a longer request runs alone
Response = tuple[int, bytes]  # an HTTP status and a JSON body
_BREAK = "\ufdd0"  # a noncharacter, so no text needs it


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _ImageUrl(BaseModel):
    url: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[_TextPart | _ImagePart]

    @property
    def parts(self) -> list[_TextPart | _ImagePart]:
        if self.content and isinstance(self.content, list):
            return self.content
        return [_TextPart(type="text", text=self.content or "")]


class _JsonSchema(BaseModel):
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema = _JsonSchema()


class _Request(BaseModel):
    """The fields that are heeded. Like vLLM, it ignores those it does not know."""

    messages: list[_Message] = Field(min_length=1)
    cap: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, gt=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    response_format: _ResponseFormat = _ResponseFormat()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[Literal["size"], dict[str, int]] = {}

    @property
    def image_urls(self) -> list[str]:
        return [part.image_url.url for message in self.messages for part in message.parts if part.type == "image_url"]


@dataclass
class _Generation:
    """A reply that is under way."""

    request: _Request
    inputs: Any
    sampler: Sampler
    cap: int
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    state: State | None = None
    finish: str | None = None


class EmbeddedModel:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        if revision and storage.is_remote(name):
            name = local_copy(name, revision)
        self._processor, self._model = load(name, revision, _from_pretrained)
        check_weights(self._name, self._model.named_parameters())
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._image_processor: Any = getattr(self._processor, "image_processor", None)
        config = self._model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", self._tokenizer.model_max_length)
        ends = self._model.generation_config.eos_token_id
        self._ends = sorted({self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})
        self._vocabulary = llguidance.hf.from_tokenizer(
            self._tokenizer, max(config.vocab_size, len(self._tokenizer)), self._ends
        )
        self._inside_special_tokens = _allow_breaks(self._tokenizer)
        self._encoded_images: OrderedDict[int, Any] = OrderedDict()
        self._decoder = Decoder(self._model) if can_batch(self._model) else None
        self._under_way: dict[int, _Generation] = {}
        self._last_prefill: tuple[Any, State] | None = None
        if self._model.device.type == "cpu":
            cpu_inference.speed_up(self._model)

    @torch.inference_mode()
    def advance(self, bodies: Mapping[int, bytes]) -> dict[int, Response]:
        """Works on chat-completions requests for a while, and answers those that end. Call it again with the rest.

        The caller holds every request until it is answered, so an actor that restarts loses only time.
        """
        self._under_way = {
            ticket: one for ticket, one in self._under_way.items() if ticket in bodies and not one.finish
        }
        for ticket, body in islice(bodies.items(), EMBEDDED_BATCH):
            if ticket not in self._under_way:
                if not isinstance(admitted := self._admit(body), _Generation):
                    return {ticket: admitted}
                self._under_way[ticket] = admitted
            if (generation := self._under_way[ticket]).tokens:
                continue
            running = [one for one in self._under_way.values() if one.tokens]
            if running and sum(len(one.prompt) + one.cap for one in (*running, generation)) > _TOKENS_PER_BATCH:
                break
            try:
                self._begin(generation)
            except RuntimeError as error:  # out of memory, above all
                return {ticket: _failure(500, str(error))}
            if generation.finish:
                return {ticket: self._response(generation)}
        return self._decode({ticket: one for ticket, one in self._under_way.items() if one.tokens})

    def _admit(self, body: bytes) -> _Generation | Response:
        try:
            request = _Request.model_validate_json(body)
            schema = _schema_matcher(request.response_format, self._vocabulary)
            inputs = self._inputs(request)
        except ValidationError as error:
            problem = error.errors()[0]
            return _failure(400, f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}")
        except (ValueError, TypeError, TemplateError) as error:
            return _failure(400, str(error))
        sampler = Sampler(request.temperature, request.top_p, request.repetition_penalty, request.seed, schema)
        room = self._context - len(prompt := inputs["input_ids"][0].tolist())
        return _Generation(request, inputs, sampler, min(request.cap or room, room), prompt)

    def _inputs(self, request: _Request) -> Any:
        if request.image_urls and not self._image_processor:
            raise ValueError(f"{self._name} is not a multimodal model: it reads text only, and was sent an image.")
        prompt = self._prompt(request)
        pictures: dict[str, Any] = {}
        if images := [_open_image(url) for url in request.image_urls]:
            pictures["images"] = [images]
            if size := request.mm_processor_kwargs.get("size"):
                pictures["size"] = size
            if self._tiles_on_cpu():
                tile = self._image_processor.max_image_size["longest_edge"]
                most = (size or self._image_processor.size)["longest_edge"]
                pictures["size"] = {"longest_edge": min(_longest_edge(images, tile), most)}
        inputs = self._processor(text=[prompt], add_special_tokens=False, return_tensors="pt", **pictures)
        if (length := inputs["input_ids"].shape[1]) >= self._context:
            raise ValueError(
                f"This model's maximum context length is {self._context} tokens. "
                f"However, your prompt contains {length} input tokens."
            )
        return inputs

    def _prompt(self, request: _Request) -> str:
        turns = [{"role": message.role, "content": self._content(message)} for message in request.messages]
        render = partial(self._processor.apply_chat_template, tokenize=False, **request.chat_template_kwargs)
        begun = request.messages[-1].content
        continues, is_new = request.continue_final_message, request.add_generation_prompt
        if continues and not is_new and isinstance(begun, str) and begun.startswith("<think>"):
            return with_prefill(render(turns[:-1], add_generation_prompt=True), self._as_text(begun))
        return str(render(turns, add_generation_prompt=is_new, continue_final_message=continues))

    def _as_text(self, text: str) -> str:
        return self._inside_special_tokens.sub(rf"\g<0>{_BREAK}", text)

    def _content(self, message: _Message) -> str | list[dict[str, str]]:
        content = []
        for is_text, parts in groupby(message.parts, lambda part: part.type == "text"):
            if is_text:  # joined first, because two parts could spell a special token between them
                text = "".join(part.text for part in parts if part.type == "text")
                content.append({"type": "text", "text": self._as_text(text)})
            else:
                content += [{"type": "image"} for _ in parts]
        return content if self._image_processor else content[0]["text"]

    def _tiles_on_cpu(self) -> bool:
        """Whether this is a model of SmolVLM's family, whose time on a CPU goes into the tiles of its images."""
        return self._model.device.type == "cpu" and self._model.config.model_type in ("idefics3", "smolvlm")

    def _encode_images(self, request: _Request, inputs: Any) -> Any:
        """Takes the pixels out of `inputs`. A retry or a verifier sends the same images again."""
        pixels, mask = inputs.pop("pixel_values"), inputs.pop("pixel_attention_mask")
        key = _images_key(request)
        if key not in self._encoded_images:
            encoded = self._model.get_image_features(pixels, mask, return_dict=True)
            self._encoded_images[key] = type(encoded)(pooler_output=encoded.pooler_output)  # the rest is 20 times this
        self._encoded_images.move_to_end(key)
        if len(self._encoded_images) > _CACHED_IMAGE_SETS:
            self._encoded_images.popitem(last=False)
        return self._encoded_images[key]

    def _begin(self, generation: _Generation) -> None:
        """Up to the first token. A model of a family that is not batched writes its whole reply here."""
        request, inputs, generation.inputs = generation.request, generation.inputs.to(self._model.device), None
        if request.image_urls and self._tiles_on_cpu():
            inputs["mm_encoder_outputs"] = {"image": self._encode_images(request, inputs)}
        if not self._decoder:
            return self._generate_alone(generation, inputs)
        key = generation.prompt, _images_key(request)  # the rollouts of a problem come one after another
        if not self._last_prefill or self._last_prefill[0] != key:
            self._last_prefill = key, self._decoder.prefill(inputs)
        generation.state = self._last_prefill[1]
        self._add_token(generation, generation.state.logits)

    def _decode(self, batch: dict[int, _Generation]) -> dict[int, Response]:
        assert self._decoder
        rows = list(batch.values())
        try:
            for _ in range(_STEPS_PER_CALL):
                states = self._decoder.step([one.state for one in rows if one.state], [one.tokens[-1] for one in rows])
                for generation, state in zip(rows, states, strict=True):
                    generation.state = state
                    self._add_token(generation, state.logits)
                if ended := {ticket: self._response(one) for ticket, one in batch.items() if one.finish}:
                    return ended
        except RuntimeError as error:
            return dict.fromkeys(batch, _failure(500, str(error)))
        return {}

    def _generate_alone(self, generation: _Generation, inputs: Any) -> None:
        def only_chosen(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            self._add_token(generation, scores[0])
            return torch.nn.functional.one_hot(torch.tensor(generation.tokens[-1:]), scores.shape[1]).to(scores)

        def has_ended(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([generation.finish is not None], device=tokens.device)

        self._model.generate(
            **inputs,
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=generation.cap,
            eos_token_id=self._ends,
            logits_processor=transformers.LogitsProcessorList([only_chosen]),
            stopping_criteria=transformers.StoppingCriteriaList([has_ended]),
        )
        generation.finish = generation.finish or "length"

    def _add_token(self, generation: _Generation, logits: torch.Tensor) -> None:
        # Finite weights can still overflow. Greedy decoding would take token 0, and the reply would pass for wrong.
        if not logits.max().isfinite():
            raise not_finite(self._name, "its output is")
        tokens = generation.tokens
        tokens.append(generation.sampler.choose(generation.prompt + tokens, logits))
        if tokens[-1] in self._ends:
            generation.finish = "stop"
        # A token can end inside a character.
        elif len(tokens) % _TOKENS_PER_LOOP_CHECK == 0 and is_looping(self._tokenizer.decode(tokens).rstrip("\ufffd")):
            generation.finish = "repetition"
        elif len(tokens) == generation.cap:
            generation.finish = "length"

    def _response(self, generation: _Generation) -> Response:
        tokens, finish, read = generation.tokens, generation.finish, len(generation.prompt)
        text = self._tokenizer.decode(
            tokens[:-1] if finish == "stop" else tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
        usage = {"prompt_tokens": read, "completion_tokens": len(tokens), "total_tokens": read + len(tokens)}
        return 200, orjson.dumps(
            {"object": "chat.completion", "model": self._name, "choices": [choice], "usage": usage}
        )


def _schema_matcher(wanted: _ResponseFormat, vocabulary: LLTokenizer) -> LLMatcher | None:
    if wanted.type == "text":
        return None
    # Given the choice, a weak model runs on in blanks, or in keys of its own.
    grammar = LLMatcher.grammar_from_json_schema(_closed(wanted.json_schema.definition), {"whitespace_flexible": False})
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(f"The JSON schema cannot be used: {matcher.get_error()}")
    return matcher


def _images_key(request: _Request) -> int:
    return xxhash.xxh3_128_intdigest(orjson.dumps([request.image_urls, request.mm_processor_kwargs]))


def _closed(schema: Any) -> Any:
    """The schema, with each object held to the keys that it lists unless it says otherwise."""
    if isinstance(schema, list):
        return [_closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    closing = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closing | {key: _closed(part) for key, part in schema.items()}


def _failure(status: int, message: str) -> Response:
    kind = "BadRequestError" if status == 400 else "InternalServerError"
    return status, orjson.dumps({"error": {"message": message, "type": kind, "param": None, "code": status}})


def _allow_breaks(tokenizer: Any) -> re.Pattern[str]:
    """Lets `_BREAK` turn a special token into plain text, and returns the pattern after which to put it.

    A tokenizer finds special tokens before it normalises. So a break hides one, and is gone before the model reads.
    """
    backend = tokenizer.backend_tokenizer
    existing = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *existing])
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile(f"(?={'|'.join(map(re.escape, special))}).", re.DOTALL)


def _open_image(url: str) -> Image.Image:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError("The embedded model takes images as base64 data URLs only.")
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(data)))).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Failed to load image: {error}") from error
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _longest_edge(images: list[Image.Image], tile: int) -> int:
    """The largest size whose tiles fit the budget. Left alone, the processor scales even a thumbnail up to 17 tiles."""
    needed = math.ceil(max(max(image.size) for image in images) / tile)
    for along in range(min(needed, _MAX_TILES_PER_SIDE), 1, -1):
        # Each image is a grid of tiles, and one more that shows it whole.
        tiles = sum(along * math.ceil(along * min(image.size) / max(image.size)) + 1 for image in images)
        if tiles <= _CPU_TILES_PER_REQUEST:
            return along * tile
    return tile


def _from_pretrained(name: str, options: Options) -> tuple[Any, Any]:
    config = transformers.AutoConfig.from_pretrained(name, **options)
    kinds: tuple[Any, Any] = transformers.AutoTokenizer, transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        kinds = processor_class(config), transformers.AutoModelForImageTextToText
    processor = kinds[0].from_pretrained(name, **options)
    if not processor.chat_template:
        raise ValueError("it has no chat template")
    dtype = torch.bfloat16 if torch.cuda.is_available() or cpu.has_bfloat16() else torch.float32
    return processor, kinds[1].from_pretrained(name, dtype=dtype, **options)
