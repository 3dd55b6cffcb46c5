"""The client against servers that behave as vLLM, Ollama, Gemini and OpenAI do, in their own words."""

from collections import Counter

import pytest
from aiohttp import web
from transformers.utils.chat_template_utils import render_jinja_template

from jori.infra.errors import RunError
from jori.infra.models.provenance import stored_refusals
from jori.infra.models.requests import Request
from jori.infra.models.truncation import SHORT_PROMPT
from tests.infra.test_model_client import ask_all, echo, numbered, picture, with_client
from tests.llama_server import THINKING_TEMPLATES, real_template
from tests.model_server import ModelServer, error, reply

PREFILL = "<think>\nIt is red. Wait,"


def render(template, body):
    """As vLLM does, through transformers."""
    options = {name: body[name] for name in ("add_generation_prompt", "continue_final_message") if name in body}
    options = {"add_generation_prompt": True} | options | body.get("chat_template_kwargs", {})
    return render_jinja_template([body["messages"]], chat_template=real_template(template).read_text(), **options)[0][0]


def think(output, url, *assignments):
    request = Request("test", ["Which colour?"], 50, 0.7, prefill=PREFILL, with_thinking=True)
    return with_client(output, url, lambda client: client.ask(Counter(), "reader", request, str), *assignments)


def templated(template, owner):
    """A token is a character."""
    server = ModelServer(lambda call: reply("en, eight", tokens=(len(render(template, call.body)), 3)))
    server.cards["small"] = {"owned_by": owner}
    return server


@pytest.mark.parametrize("extra", ["{}", "{chat_template_kwargs: {enable_thinking: false}}"])
@pytest.mark.parametrize("template", THINKING_TEMPLATES)
def test_vllm_gets_a_prompt_that_ends_in_one_open_think(tmp_path, template, extra):
    sent = []

    def complete(body):
        sent.append(body)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 3}
        return {"choices": [{"text": " no.</think>Blue", "finish_reason": "stop"}], "usage": usage}

    with templated(template, "vllm") as server:
        server.native = {
            "/tokenize": lambda body: {"tokens": list(map(ord, render(template, body)))},
            "/detokenize": lambda body: {"prompt": "".join(map(chr, body["tokens"]))},
            "/v1/completions": complete,
        }
        assert think(tmp_path, server.url, f"default.extra={extra}") == " no.</think>Blue"
    assert sent[-1]["prompt"].endswith(f"Which colour?<|im_end|>\n<|im_start|>assistant\n{PREFILL}")
    assert [sent[-1][name] for name in ("max_tokens", "temperature", "top_k")] == [50, 0.7, -1]


@pytest.mark.parametrize("owner", ["vllm", "a gateway"])
def test_a_server_that_renders_no_prompt_is_refused_if_its_template_closes_the_thinking(tmp_path, owner):
    for template in ("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "glm4moe"):
        with templated(template, owner) as server, pytest.raises(RunError, match="closed <think>"):
            think(tmp_path, server.url)
    for template in ("qwen3_instruct_2507", "qwen3_vl", "deepseek_r1_distill"):
        with templated(template, owner) as server:
            assert think(tmp_path / template, server.url) == "en, eight"


@pytest.mark.parametrize(("owner", "top_k"), [("vllm", -1), ("sglang", -1), ("llamacpp", 0), ("openai", None)])
def test_no_sampling_is_left_to_the_models_files_and_replies_keep_their_keys(tmp_path, owner, top_k):
    with ModelServer(echo) as server:
        ask_all(tmp_path, server.url, ["stored"])
        server.cards["small"] = {"owned_by": owner}
        ask_all(tmp_path, server.url, ["stored", "new"])
        ask_all(tmp_path, server.url, ["own"], "default.extra={top_k: 20, top_p: null}")
    _, new, own = (call.body for call in server.calls)
    assert new.get("top_k") == top_k and new.get("top_p") == (None if top_k is None else 1)
    assert new.get("repetition_penalty", new.get("repeat_penalty")) == new.get("top_p")
    assert own["top_k"] == 20 and "top_p" not in own


def gemini(call):
    message = 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'
    return (
        web.json_response([{"error": {"code": 400, "message": message}}], status=400) if "seed" in call.body else None
    )


def openai(call):
    message = "Unsupported value: 'temperature' does not support 0.0 with this model."
    return error(400, message) if "temperature" in call.body else None


@pytest.mark.parametrize(
    ("refusals", "left"), [([gemini], {"temperature"}), ([openai], {"seed"}), ([gemini, openai], set())]
)
def test_a_field_that_an_api_refuses_is_left_out(tmp_path, capsys, refusals, left):
    def answer(call):
        refused = [one for refuse in refusals if (one := refuse(call)) is not None]
        return refused[0] if refused else error(400, "Not allowed") if call.text == "bad" else echo(call)

    with ModelServer(answer) as server:
        answers = ask_all(tmp_path, server.url, [*numbered(9), "bad"], "default.concurrency=3")
        assert answers == [*map(str.upper, numbered(9)), "rejected: refused"]
        assert server.calls[-1].body.keys() & {"seed", "temperature"} == left and len(server.calls) < 20
        assert [refusal.body.keys() & {"seed", "temperature"} for _, refusal in stored_refusals(str(tmp_path))] == [
            left
        ]
        with pytest.raises(RunError, match="whatever the data"):
            ask_all(tmp_path, server.url, ["q"], "default.extra={seed: 1, temperature: 0.5}")
    assert capsys.readouterr().err.count("so requests go without") == 1


def test_a_refusal_that_quotes_the_record_costs_no_field(tmp_path):
    with ModelServer(lambda call: error(400, call.text) if "seed" in call.text else echo(call)) as server:
        answers = ask_all(tmp_path, server.url, ["a seed's temperature", "q"], "default.concurrency=1")
    assert answers == ["rejected: refused", "Q"] and all("seed" in call.body for call in server.calls)


def drop_parts(costs, context):
    """Ollama makes a message of each part, and drops the earliest that do not fit."""
    return next(sum(costs[start:]) for start in range(len(costs)) if sum(costs[start:]) <= context)


def cut_tokens(costs, context):
    return min(sum(costs), context)


def drop_images(costs, context):
    return sum(costs) - 768 * max(costs.count(768) - context // 768, 0)


class Truncating(ModelServer):
    def __init__(self, fit, context=2048):
        super().__init__(self.answer)
        self.fit, self.context, self.counts_tokens = fit, context, True

    def answer(self, call):
        costs = [len(part["text"]) // 4 if "text" in part else 768 for part in call.parts]
        return reply("yes", tokens=(self.fit(costs, self.context), 1))


def pages(count, question="Is it so?"):
    return [*map(picture, range(count)), question]


@pytest.mark.parametrize("fit", [drop_parts, cut_tokens, drop_images])
def test_a_reply_without_the_first_pages_is_rejected_until_the_server_has_room(tmp_path, fit):
    async def resend(client):
        refusals = [refusal for _, refusal in stored_refusals(str(tmp_path))]
        return {await client.resend(client.http_replicas("reader")[0], refusal) for refusal in refusals}

    with Truncating(fit) as server:
        for _ in range(2):
            answers = ask_all(tmp_path, server.url, [pages(count) for count in (2, 4, 1, 3, 0)])
            assert answers == ["yes", "rejected: too_long", "yes", "rejected: too_long", "yes"]
            assert with_client(tmp_path, server.url, resend) == {False}
        server.context = 8192
        assert with_client(tmp_path, server.url, resend) == {True}
        assert ask_all(tmp_path, server.url, [pages(4), pages(3)]) == ["yes"] * 2


def test_a_text_that_was_cut_to_fit_is_rejected(tmp_path):
    with Truncating(cut_tokens) as server:
        assert ask_all(tmp_path, server.url, ["word " * 900, "word " * 9000]) == ["yes", "rejected: too_long"]


def test_only_requests_larger_than_any_before_are_tried(tmp_path):
    with Truncating(drop_parts) as server:
        assert set(ask_all(tmp_path, server.url, [pages(2, f"Is it {one}?") for one in range(100, 200)])) == {"yes"}
    assert sum(SHORT_PROMPT not in call.text for call in server.calls) == 102


@pytest.mark.parametrize("fit", [lambda *_: 0, lambda costs, _: sum(cost for cost in costs if cost != 768)])
def test_a_server_that_counts_no_tokens_or_no_images_is_not_blamed(tmp_path, fit):
    with Truncating(fit) as server:
        assert ask_all(tmp_path, server.url, [pages(4)]) == ["yes"]


def test_a_cap_that_is_ignored_goes_under_its_older_name(tmp_path):
    def ollama(call):
        cap = call.body.get("max_tokens")
        return reply("A long story", "length" if cap else "stop", (100, cap or 900))

    with ModelServer(ollama) as server:
        answers = ask_all(tmp_path, server.url, numbered(3), "default.concurrency=1", "attempts=1")
    assert answers == ["rejected: cut_off"] * 3
    assert [call.body.get("max_tokens") for call in server.calls] == [None, 50, 50, 50]
