"""Samples replies from vLLM servers, which load the new weights from a shared folder before each step."""

import base64
import io
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
import urllib3

from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import api_key, base_urls
from jori.schemas.models import Role
from jori.schemas.train import GrpoSettings
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import read_image
from jori.tasks.training.job import Job
from jori.tasks.training.learner import Learner
from jori.tasks.training.methods.sampling import Asked, Reply, as_reply, end_tokens
from jori.tasks.training.models import save_weights
from jori.tasks.training.packs import ImageUse, UnreadableImage

_RESETS = ("reset_prefix_cache", "reset_mm_cache", "reset_encoder_cache")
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


def weights_folder(job: Job) -> str:
    folder = storage.absolute(job.settings.grpo.weights or f"{job.checkpoint_folder}/sampler")
    if storage.is_remote(folder):
        raise UserError("vLLM loads new weights from a local folder. Name one that it shares in grpo.weights.")
    return f"{folder}/{job.version}" if job.settings.grpo.weights else folder


def check_servers(job: Job) -> None:
    """Before any weights load."""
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
                list(threads.map(self._reload, self._servers.urls))
        dist.barrier()

    def _reload(self, url: str) -> None:
        self._servers.post(
            url, "collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": self._folder}}
        )
        for reset in _RESETS:  # they hold what the old weights worked out
            self._servers.post(url, reset)

    def sample(self, asked: Sequence[Asked], count: int, temperature: float) -> list[list[Reply]]:
        urls = itertools.islice(itertools.cycle(self._servers.urls), self._learner.mesh.rank, None)
        with ThreadPoolExecutor(max(self._settings.at_once // count, 1)) as threads:
            return list(threads.map(partial(self._ask, count, temperature), asked, urls))

    def _ask(self, count: int, temperature: float, asked: Asked, url: str) -> list[Reply]:
        prompt = asked.prompt
        assert prompt.problem
        try:
            images = iter([{"type": "image_url", "image_url": {"url": self._data_url(one)}} for one in prompt.images])
        except UnreadableImage:
            return []
        messages = [
            {"role": role, "content": [next(images) if one is None else {"type": "text", "text": one} for one in parts]}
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
        body |= {"max_completion_tokens": self._settings.max_tokens, "logprobs": True, "return_token_ids": True}
        answer = self._servers.post(url, "v1/chat/completions", body)
        theirs, ours = answer["prompt_token_ids"].count(self._image_token), sum(one.tokens for one in prompt.images)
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

    def _data_url(self, image: ImageUse) -> str:
        rgb, vision = read_image(image.path), self._encoder.vision
        rgb.resize(vision.frame(*rgb.size), vision.processor.resample).save(
            file := io.BytesIO(), "PNG", compress_level=1
        )
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
