"""The client against a real llama.cpp server."""

import asyncio
from collections import Counter
from typing import Literal

import pytest
from pydantic import BaseModel

from jori.infra.concurrency import together
from jori.infra.errors import UserError
from jori.infra.models import service
from jori.infra.models.requests import Request
from tests.infra.test_model_client import ask_all, with_client
from tests.llama_server import CONTEXT, LlamaServer, write_model

pytestmark = pytest.mark.integration


class Verdict(BaseModel):
    colour: Literal["red", "빨강"]
    is_sure: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama") / "tiny.gguf")


@pytest.fixture(scope="module")
def server(model):
    with LlamaServer(model) as server:
        yield server


def start_of_reply(client, text, **fields):
    request = Request("test", [text], 12, start_will_do=True, attempts=1)._replace(**fields)
    return client.ask(Counter(), "reader", request, str)


def test_a_model_that_knows_no_json_replies_in_the_schema(server, tmp_path):
    bill, request = Counter(), Request("test", ["Which colour?"], 400)
    verdict = with_client(tmp_path, server.url, lambda client: client.ask_for(bill, "reader", request, Verdict))
    assert isinstance(verdict, Verdict) and bill["reader/test/calls"] == 1 and bill["reader/test/input_tokens"] > 13


def test_a_request_over_the_context_costs_only_its_record(server, tmp_path):
    answers = ask_all(tmp_path, server.url, ["a" * 2 * CONTEXT, "short"], "attempts=1")
    assert answers == ["rejected: too_long", "rejected: cut_off"]


def test_samples_differ_though_the_model_ships_top_k_1(server, tmp_path):
    def samples(client):
        return together(start_of_reply(client, "Go", temperature=1, sample=sample) for sample in range(4))

    assert len(set(with_client(tmp_path, server.url, samples))) == 4
    assert len(set(with_client(tmp_path, server.url, samples, "default.extra={top_k: null}"))) == 1


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_5_nothink"])
def test_a_thinker_goes_on_from_one_open_think(model, tmp_path, monkeypatch, template):
    prompts, post, prefill = [], service.HttpReplica._post, "<think>\nIt is red. Wait,"

    def recording(replica, url, body):
        prompts.append(body.get("prompt"))
        return post(replica, url, body)

    monkeypatch.setattr(service.HttpReplica, "_post", recording)
    with LlamaServer(model, template) as server:
        added = with_client(
            tmp_path, server.url, lambda client: start_of_reply(client, "Which?", prefill=prefill, with_thinking=True)
        )
    assert prompts[-1] == f"<|im_start|>user\nWhich?<|im_end|>\n<|im_start|>assistant\n{prefill}"
    assert 0 < len(added) <= 12  # its chat route would repeat the prefill


def test_a_run_outlasts_a_restart_but_not_one_with_other_weights(model, tmp_path):
    async def across_a_restart(client, texts):
        first = await start_of_reply(client, texts[0])
        server.stop()
        waiting = asyncio.ensure_future(start_of_reply(client, texts[1]))
        await asyncio.to_thread(server.start)
        return first, await waiting, client.calls

    with LlamaServer(model) as server:
        *replies, calls = with_client(tmp_path / "out", server.url, lambda client: across_a_restart(client, "ab"))
        assert all(replies) and calls > 2
        server.model = write_model(tmp_path / "other.gguf", seed=1)
        with pytest.raises(UserError, match=r"other\.gguf"):
            with_client(tmp_path / "out", server.url, lambda client: across_a_restart(client, "cd"))
