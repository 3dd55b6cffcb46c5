"""Samples GRPO's replies: in process from a whole copy of the weights, or from vLLM servers, which load the new
weights from a shared folder before each step."""

import base64
import io
import itertools
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
import urllib3
from PIL import Image
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.hashing import fingerprint
from jori.infra.models import cpu
from jori.infra.models.roles import api_key, base_urls
from jori.infra.runner import batches
from jori.schemas.models import Role
from jori.schemas.train import GrpoSettings
from jori.tasks.training.attention import attend
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import read_image
from jori.tasks.training.data.processor import ProcessorVision
from jori.tasks.training.experts import hidden_of
from jori.tasks.training.families import family_of
from jori.tasks.training.job import Job
from jori.tasks.training.layers import TEXT
from jori.tasks.training.learner import Learner
from jori.tasks.training.linear_attention import Recurrence, is_linear
from jori.tasks.training.models import base_weights, load_weights, merged_weights, save_weights
from jori.tasks.training.packs import Sample, SampleImage, UnreadableImage
from jori.tasks.training.plain import on_device

# torch prefers cuDNN on new cards, but it makes a plan for every new length, and so for every token.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Request(NamedTuple):
    prompt: Sample
    seed: tuple[int, ...]


class Reply(NamedTuple):
    tokens: np.ndarray  # with the one that ended it
    ended: bool
    log_probs: np.ndarray | None = None


class _Read(NamedTuple):
    """A prefilled prompt."""

    last: Tensor
    stored: list[Any]  # per layer, its keys and values as [2, heads, tokens, width], or its Recurrence
    length: int
    position: int  # of the next token


def end_tokens(learner: Learner, encoder: Encoder) -> set[int]:
    named = learner.model.generation_config.eos_token_id
    return {encoder.chat_tokenizer.end_of_answer, *([] if named is None else np.atleast_1d(named).tolist())}


def as_reply(tokens: Sequence[int], ends: Collection[int], image_token: int) -> Reply:
    """An image token would stand for no image, so a reply breaks off before it."""
    kept = np.array(tokens[: tokens.index(image_token)] if image_token in tokens else tokens, np.int64)
    return Reply(kept, len(kept) > 0 and int(kept[-1]) in ends)


class LocalSampler:
    def __init__(self, job: Job, learner: Learner, encoder: Encoder) -> None:
        self._learner, self._encoder, self._settings = learner, encoder, job.settings.grpo
        self._model = model = load_weights(job.model).requires_grad_(False).eval()
        for weight in model.parameters():  # the buffers of the rotations stay in float32
            weight.data = weight.data.to(learner.dtype, copy=True)
        self._device = learner.mesh.device
        self._family: Any = family_of(model.config)(model.to(self._device))
        if self._device.type == "cpu":
            cpu.speed_up(model)
        self._ends, self.held_bytes = end_tokens(learner, encoder), sum(weight.nbytes for weight in model.parameters())

    @torch.no_grad()
    def update(self) -> None:
        changing = [
            named for named in base_weights(self._learner) if named[1].requires_grad or ".base_layer." in named[0]
        ]
        for name, weight in merged_weights(self._learner, changing):
            self._model.get_parameter(name).copy_(weight)

    @torch.no_grad()
    @sdpa_kernel(_WITHOUT_CUDNN)
    def sample(self, asked: Sequence[Request], count: int, temperature: float) -> list[list[Reply]]:
        groups: list[list[Reply]] = []
        for batch in batches(asked, lambda _: count, self._settings.at_once):
            reads = [self._read(request.prompt) for request in batch]
            readable = [(read, request.seed) for request, read in zip(batch, reads, strict=True) if read]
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
        features, stored = self._family.features(shown) if shown else [], list[Any]()
        if features:
            hidden = hidden.index_copy(0, slots, features.pop(0))
        rotation = self._family.rotation(hidden, torch.from_numpy(prompt.positions).to(self._device))
        for layer in text.layers:
            if is_linear(layer):
                output, recurrence = Recurrence.read(layer, hidden)
                stored.append(recurrence)
            else:
                query, key, value, *gate = TEXT.before(layer, hidden, rotation)
                stored.append(torch.stack([key, value]).transpose(1, 2))
                output = TEXT.after(layer, hidden, attend([len(tokens)], True, query, key, value), *gate)
            hidden = hidden_of(output)
            if features:
                hidden = hidden.index_add(0, slots, features.pop(0))
        return _Read(hidden[-1], stored, len(tokens), int(prompt.positions.max()) + 1)

    def _continue(self, reads: Sequence[_Read], dice: Sequence[np.random.Generator], temperature: float) -> list[Reply]:
        text, most, image_token = self._family.text, self._settings.max_tokens, self._model.config.image_token_id
        lengths, hidden = [read.length for read in reads], torch.stack([read.last for read in reads])
        start = max(lengths)
        caches = [_cache(stored, start, most) for stored in zip(*(read.stored for read in reads), strict=True)]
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
                    [rows[index] for index in going],
                    tokens[going],
                    seen[going],
                    positions[going],
                )
                for number, cache in enumerate(caches):
                    caches[number] = (
                        Recurrence(*(part[going] for part in cache))
                        if isinstance(cache, Recurrence)
                        else cache[:, going]
                    )
            hidden = text.embed_tokens(tokens)
            rotation = self._family.rotation(hidden, positions.expand(self._family.position_axes, -1))
            for layer, cache in zip(text.layers, caches, strict=True):
                if isinstance(cache, Recurrence):
                    hidden = hidden_of(cache.step(layer, hidden))
                    continue
                query, cache[0, :, :, end - 1], cache[1, :, :, end - 1], *gate = TEXT.before(layer, hidden, rotation)
                # The queries that share a key-value head go as its sequence, so that nothing is repeated.
                shared = query.unflatten(1, (cache.shape[2], -1))
                attended = scaled_dot_product_attention(
                    shared, cache[0, :, :, :end], cache[1, :, :, :end], seen[..., :end]
                )
                hidden = hidden_of(TEXT.after(layer, hidden, attended.flatten(1, 2), *gate))
            positions = positions + 1
        return [as_reply(tokens, self._ends, image_token) for tokens in said]


class PlainSampler(LocalSampler):
    """For the plain path: the model's own `generate`, on the replies to one prompt at a time."""

    @torch.no_grad()
    def sample(self, asked: Sequence[Request], count: int, temperature: float) -> list[list[Reply]]:
        groups: list[list[Reply]] = []
        for prompt, seed in asked:
            try:
                images = [Image.fromarray(self._encoder.pixels(image).numpy()) for image in prompt.images]
            except UnreadableImage:
                groups.append([])
                continue
            dice = [np.random.default_rng([number, *seed]) for number in range(count)]
            shares = batches(dice, lambda _: 1, self._settings.at_once)
            groups.append([reply for share in shares for reply in self._generate(prompt, images, share, temperature)])
        return groups

    def _generate(
        self, prompt: Sample, images: list[Image.Image], dice: Sequence[np.random.Generator], temperature: float
    ) -> list[Reply]:
        def only_the_drawn(_: Tensor, logits: Tensor) -> Tensor:
            drawn = _draw(logits, [die.random() for die in dice], temperature)
            return torch.full_like(logits, -torch.inf).scatter(1, drawn[:, None], 0)

        model, vision = self._model, self._encoder.vision
        assert isinstance(vision, ProcessorVision)
        stops = sorted({*self._ends, vision.image_token})
        # The makers' settings, such as a repetition penalty, would change the distribution that the loss assumes.
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=self._settings.max_tokens, eos_token_id=stops, pad_token_id=min(self._ends), use_cache=True
        )
        inputs = on_device(vision.inputs([prompt] * len(dice), [images] * len(dice)), self._device, self._learner.dtype)
        replies = []
        for row in model.generate(**inputs, logits_processor=[only_the_drawn])[:, len(prompt.tokens) :].tolist():
            end = next((place + 1 for place, token in enumerate(row) if token in stops), len(row))
            replies.append(as_reply(row[:end], self._ends, vision.image_token))
        return replies


def make_sampler(job: Job, learner: Learner, encoder: Encoder) -> "LocalSampler | ServerSampler":
    local = PlainSampler if isinstance(encoder.vision, ProcessorVision) else LocalSampler
    return (ServerSampler if job.settings.grpo.url else local)(job, learner, encoder)


def _cache(stored: Sequence[Any], start: int, more: int) -> Tensor | Recurrence:
    """One layer's, for all rows. The prompts end at `start`, so that every row's next token goes to the same place."""
    if isinstance(stored[0], Recurrence):
        return Recurrence(*map(torch.cat, zip(*stored, strict=True)))
    _, heads, _, width = stored[0].shape
    cache = stored[0].new_zeros(2, len(stored), heads, start + more, width)
    for row, prompt in enumerate(stored):
        cache[:, row, :, start - prompt.shape[2] : start] = prompt
    return cache


def _draw(logits: Tensor, dice: Sequence[float], temperature: float) -> Tensor:
    """Each reply has dice of its own, so it does not depend on what it is sampled beside."""
    if not temperature:
        return logits.argmax(-1)
    shares = (logits.float() / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(shares, shares.new_tensor(dice)[:, None] * shares[:, -1:], right=True)
    return drawn[:, 0].clamp(max=logits.shape[1] - 1)


_RESETS = ("reset_prefix_cache", "reset_mm_cache", "reset_encoder_cache")
_RESET_TRIES, _SECONDS_BETWEEN_RESETS = 60, 0.5
_PATIENCE = urllib3.Retry(8, backoff_factor=0.5, backoff_max=15, status_forcelist=(429, 502, 503), allowed_methods=None)


class Servers:
    def __init__(self, settings: GrpoSettings) -> None:
        self.urls = [url.removesuffix("/v1") for url in base_urls("sampler", settings.url or [])]
        key = api_key("sampler", Role(api_key_env=settings.api_key_env))
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        timeout = urllib3.Timeout(connect=5, read=3600)
        self._pool = urllib3.PoolManager(len(self.urls), headers, maxsize=settings.at_once, timeout=timeout)

    def post(self, url: str, path: str, body: Any = None, patience: urllib3.Retry | bool = _PATIENCE) -> Any:
        try:
            answer = self._pool.request("POST", f"{url}/{path}", json=body, retries=patience, redirect=False)
        except urllib3.exceptions.HTTPError:
            raise RunError(
                f"The vLLM server at {url} does not answer. The same command goes on once it does."
            ) from None
        if answer.status == 404 and not path.startswith("v1/"):
            raise RunError(f"The server at {url} cannot load new weights. Start vLLM with VLLM_SERVER_DEV_MODE=1.")
        if answer.status != 200:
            said = " ".join(answer.data[:300].decode(errors="replace").split())
            raise RunError(f"The vLLM server at {url} refuses /{path} with HTTP {answer.status}: {said}")
        return answer.json() if answer.data else None

    def reload(self, url: str, folder: str) -> None:
        """After a failure the server stays paused, with weights that nobody should sample, until the next reload."""
        self.post(url, "pause")
        self.post(url, "collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        for reset in _RESETS:  # they hold what the old weights worked out
            self._reset(url, reset)
        self.post(url, "resume")

    def _reset(self, url: str, path: str) -> None:
        for _ in range(_RESET_TRIES):
            if (self.post(url, path) or {}).get("success", True):
                return
            time.sleep(_SECONDS_BETWEEN_RESETS)  # its blocks are still held
        raise RunError(
            f"The vLLM server at {url} keeps answering /{path} with success: false, so it would sample from what the "
            "old weights left in its cache. Restart it; the same command then goes on."
        )


def weights_folder(job: Job) -> str:
    folder = storage.absolute(job.settings.grpo.weights or f"{job.checkpoint_folder}/sampler")
    if storage.is_remote(folder):
        raise UserError("vLLM loads new weights from a local folder. Name one that it shares in grpo.weights.")
    return f"{folder}/{job.version}" if job.settings.grpo.weights else folder


def check_servers(job: Job) -> None:
    """Refuses servers that cannot take new weights, before any weights load."""
    weights_folder(job)
    servers = Servers(job.settings.grpo)
    try:
        for url in servers.urls:
            servers.post(url, _RESETS[0], patience=False)
    except RunError as error:
        raise UserError(str(error)) from None


class ServerSampler:
    held_bytes = 0

    def __init__(self, job: Job, learner: Learner, encoder: Encoder) -> None:
        self._learner, self._encoder, self._settings = learner, encoder, job.settings.grpo
        self._servers, self._folder = Servers(self._settings), weights_folder(job)
        self._ends, self._image_token = end_tokens(learner, encoder), learner.model.config.image_token_id

    def update(self) -> None:
        dist.barrier()  # no rank is still sampling
        save_weights(self._learner, self._folder)
        if self._learner.mesh.rank == 0:
            with ThreadPoolExecutor(len(self._servers.urls)) as threads:
                list(threads.map(partial(self._servers.reload, folder=self._folder), self._servers.urls))
        dist.barrier()

    def sample(self, asked: Sequence[Request], count: int, temperature: float) -> list[list[Reply]]:
        urls = itertools.islice(itertools.cycle(self._servers.urls), self._learner.mesh.rank, None)
        with ThreadPoolExecutor(max(self._settings.at_once // count, 1)) as threads:
            return list(threads.map(partial(self._ask, count, temperature), asked, urls))

    def _ask(self, count: int, temperature: float, asked: Request, url: str) -> list[Reply]:
        prompt = asked.prompt
        assert prompt.problem
        try:
            images = iter(
                [{"type": "image_url", "image_url": {"url": self._data_url(image)}} for image in prompt.images]
            )
        except UnreadableImage:
            return []
        messages = [
            {
                "role": role,
                "content": [next(images) if piece is None else {"type": "text", "text": piece} for piece in parts],
            }
            for role, parts, *_ in prompt.problem.turns
        ]
        body = {
            "messages": messages,
            "n": count,
            "temperature": temperature,
            "seed": int(fingerprint(asked.seed)[:15], 16),
        }
        # The model's generation_config would otherwise narrow the distribution that the loss assumes.
        body |= {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "stop_token_ids": sorted(self._ends)}
        body |= {"presence_penalty": 0, "frequency_penalty": 0}
        body |= {"max_completion_tokens": self._settings.max_tokens, "logprobs": True, "return_token_ids": True}
        answer = self._servers.post(url, "v1/chat/completions", body)
        theirs, ours = answer["prompt_token_ids"].count(self._image_token), sum(image.tokens for image in prompt.images)
        if theirs != ours:
            raise RunError(
                f"The vLLM server at {url} made {theirs:,} tokens of images that training sees as {ours:,}. "
                "Serve the model that is trained, with the same limits on its images."
            )
        return [self._reply(choice) for choice in answer["choices"]]

    def _reply(self, choice: dict[str, Any]) -> Reply:
        reply = as_reply(choice["token_ids"], self._ends, self._image_token)
        logs = [token["logprob"] for token in choice["logprobs"]["content"]]
        return reply._replace(log_probs=np.array(logs[: len(reply.tokens)], np.float64))

    def _data_url(self, image: SampleImage) -> str:
        rgb, vision = read_image(image.path), self._encoder.vision
        rgb.resize(vision.frame(*rgb.size), vision.resample).save(file := io.BytesIO(), "PNG", compress_level=1)
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
