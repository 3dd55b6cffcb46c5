"""Where servers differ in the fields of a chat request. None of this is part of a stored reply's key."""

import re
from collections.abc import Collection, Set
from typing import Any, NamedTuple

import orjson

Body = dict[str, Any]
# As the servers name themselves in `owned_by`.
VLLM, SGLANG, LLAMA_CPP = "vllm", "sglang", "llamacpp"

_NEUTRAL = {"top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
# These servers fill what a request leaves out from the model's files, and top_k=1 there makes all samples the same.
_SAMPLING: dict[str | None, Body] = {
    VLLM: _NEUTRAL | {"top_k": -1, "repetition_penalty": 1},
    SGLANG: _NEUTRAL | {"top_k": -1, "repetition_penalty": 1},
    LLAMA_CPP: _NEUTRAL | {"top_k": 0, "repeat_penalty": 1},
}
_DISPENSABLE = ("seed", "temperature")
_CAP, _OLDER_CAP = "max_completion_tokens", "max_tokens"
_THINK = "<think>"
_OPENED_BY_TEMPLATE = re.compile(r"<think>\s*(?:</think>\s*)?\Z")
_FOR_THE_TEMPLATE = ("chat_template", "chat_template_kwargs", "reasoning_effort")
_FOR_CHAT_ONLY = ("messages", "continue_final_message", "add_generation_prompt", *_FOR_THE_TEMPLATE)


class Dialect(NamedTuple):
    """What has been found out about one role's servers."""

    fixed: Collection[str]  # the fields of the role's `extra`, which go as the user says
    software: str | None = None
    refused: Set[str] = frozenset()
    has_older_cap: bool = False

    def adapt(self, body: Body) -> Body:
        sampling = {name: value for name, value in _SAMPLING.get(self.software, {}).items() if name not in self.fixed}
        adapted = {name: value for name, value in (sampling | body).items() if name not in self.refused}
        if self.has_older_cap and _CAP in adapted:
            adapted.setdefault(_OLDER_CAP, adapted.pop(_CAP))
        return adapted

    def after_refusal(self, error: Any) -> "Dialect":
        """Without the fields that the error names, if a request can do without them."""
        said = orjson.dumps(error).decode()
        named = {name for name in _DISPENSABLE if name not in self.fixed and re.search(rf"\b{name}\b", said)}
        return self._replace(refused=self.refused | named)

    def after_reply(self, body: Body, output_tokens: int) -> "Dialect":
        """Ollama and llama-cpp-python ignore the cap under its newer name."""
        cap = body.get(_CAP)
        return self._replace(has_older_cap=True) if isinstance(cap, int) and output_tokens > cap else self


def new_turn(body: Body) -> Body:
    """For a server to render: a request that continues a turn, up to where that turn begins."""
    options = {name: body[name] for name in ("model", *_FOR_THE_TEMPLATE) if name in body}
    return options | {"messages": body["messages"][:-1], "add_generation_prompt": True}


def with_prefill(prompt: str, prefill: str) -> str:
    """`prompt` ends where a new turn begins, and its template may have opened the thinking there, or closed it too.

    A template cannot be left to render the prefill: Qwen3's puts an empty, closed <think> before it.
    """
    return (_OPENED_BY_TEMPLATE.sub("", prompt) if prefill.startswith(_THINK) else prompt) + prefill


def completion_body(body: Body, prompt: str) -> Body:
    """For /v1/completions. The rendered prompt has its first special token already."""
    fields = {_OLDER_CAP if name == _CAP else name: value for name, value in body.items() if name not in _FOR_CHAT_ONLY}
    prompt = with_prefill(prompt, body["messages"][-1]["content"])
    return {_OLDER_CAP: None, "add_special_tokens": False} | fields | {"prompt": prompt}
