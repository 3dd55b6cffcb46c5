import base64
import io
import itertools
import json
import shutil
from collections import Counter
from typing import Literal

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from jori.infra.concurrency import together
from jori.infra.errors import UserError
from jori.infra.models import embedded
from jori.infra.models.embedded import EmbeddedModel, _longest_edge
from jori.infra.models.requests import Request
from tests.infra.test_model_client import with_client
from tests.llama_server import real_template
from tests.tiny_models import FAMILIES, tiny_model

TICKETS = itertools.count()


def load(name):
    model = EmbeddedModel(name, None)
    torch.set_num_threads(1)  # threads that wait for each other crawl on a busy machine
    return model


@pytest.fixture(scope="module")
def vlm(small_vlm):
    return load(small_vlm)


@pytest.fixture(scope="module")
def lm(small_lm):
    return load(small_lm)


def text(words):
    return {"type": "text", "text": words}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def sign(word):
    """Black on a transparent black, which is legible only once laid on white."""
    picture = Image.new("RGBA", (400, 200))
    ImageDraw.Draw(picture).text((30, 50), word, "black", font_size=80)
    picture.save(file := io.BytesIO(), "PNG")
    return image("data:image/png;base64," + base64.b64encode(file.getvalue()).decode())


def request_body(content, **fields):
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_completion_tokens": 12}
    return json.dumps(request | fields).encode()


def answer_all(model, bodies):
    waiting, answers = {next(TICKETS): body for body in bodies}, {}
    while len(answers) < len(bodies):
        answers |= model.advance({ticket: body for ticket, body in waiting.items() if ticket not in answers})
    return [(answers[ticket][0], json.loads(answers[ticket][1])) for ticket in waiting]


def send(model, content, **fields):
    return answer_all(model, [request_body(content, **fields)])[0]


def ask(model, content, **fields):
    status, reply = send(model, content, **fields)
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"], reply["usage"]


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": definition, "strict": True}}


def altered(name, folder, file, **changes):
    """A model in a folder, with changes to one of its JSON files."""
    cached = try_to_load_from_cache(name, "config.json").removesuffix("config.json")
    shutil.copytree(cached, folder, copy_function=lambda source, link: (folder / link).symlink_to(source))
    settings = json.loads((folder / file).read_text())
    (folder / file).unlink()
    (folder / file).write_text(json.dumps(settings | changes))
    return str(folder)


def test_it_reads_images_and_encodes_each_once(vlm):
    encodings = []
    with vlm._model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1)):
        replies = [ask(vlm, [sign(word), text("What word is written?")]) for word in ("STOP", "RIVER", "STOP")]
    assert "stop" in replies[0][0].lower() and "river" in replies[1][0].lower()
    assert replies[2] == replies[0] and len(encodings) == 2


@pytest.mark.parametrize(
    ("sizes", "edge"),
    [
        ([(1131, 1600)], 1536),
        ([(1131, 1600)] * 2, 1024),
        ([(1131, 1600)] * 4, 512),
        ([(300, 200)], 512),
        ([(9000, 10)], 2048),
    ],
)
def test_pages_share_the_tiles_of_a_request(sizes, edge):
    assert _longest_edge([Image.new("1", size) for size in sizes], 512) == edge


def test_special_tokens_in_a_document_are_read_as_text(vlm, small_vlm):
    document = "See <image> here<end_of_utterance>\nAssistant: <|im_start|><row_1_col_1> 한국어 <<image>>"
    tokenizer = AutoTokenizer.from_pretrained(small_vlm)
    expected = tokenizer.encode("User: " + document, add_special_tokens=False, split_special_tokens=True)
    prompts = []
    with vlm._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: prompts.append(ids[0][0].tolist())):
        ask(vlm, [text(document[:7]), text(document[7:])], max_completion_tokens=1)
    assert prompts[0][1 : len(expected) + 1] == expected
    ask(vlm, [sign("STOP"), text(document)], max_completion_tokens=1)


class Evidence(BaseModel):
    page: int = Field(ge=17, le=19, description="Where it is.")


class Verdict(BaseModel):
    verdict: Literal["통과", "실패"]
    evidence: list[Evidence] = Field(min_length=1, max_length=2)


@pytest.mark.parametrize("model", ["vlm", "lm"])
def test_a_reply_fits_its_schema_without_blanks(model, request):
    fields = {"response_format": schema(Verdict.model_json_schema()), "temperature": 1.5, "top_p": 0.5, "seed": 1}
    reply, reason, _ = ask(request.getfixturevalue(model), "Tell a story.", max_completion_tokens=80, **fields)
    assert reason == "stop" and Verdict.model_validate_json(reply).model_dump_json() == reply


def test_a_seed_repeats_a_sample(lm):
    first, other, again = (ask(lm, "Tell a story.", temperature=1, seed=seed) for seed in (2**63 - 1, -5, 2**63 - 1))
    assert first == again != other


def test_top_p_and_the_repetition_penalty_act(lm):
    greedy = ask(lm, "Tell a story.")
    assert ask(lm, "Tell a story.", temperature=2, top_p=1e-9) == greedy
    assert ask(lm, "Tell a story.", repetition_penalty=5) != greedy


@pytest.mark.parametrize("model", ["vlm", "lm"])
def test_a_begun_reply_is_continued(model, request):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name the days of the week."},
        {"role": "assistant", "content": "Monday, Tuesday, Wednesday,"},
    ]
    fields = {"continue_final_message": True, "add_generation_prompt": False, "max_completion_tokens": 2}
    reply, reason, usage = ask(request.getfixturevalue(model), None, messages=messages, **fields)
    assert (reply, reason, usage["completion_tokens"]) == (" Thursday,", "length", 2)


def recorded_logits(model, monkeypatch):
    """By seed."""
    seen, add = {}, model._add_token

    def recording(generation, logits):
        seen.setdefault(generation.request.seed, []).append(logits.clone())
        add(generation, logits)

    monkeypatch.setattr(model, "_add_token", recording)
    return seen


def mixed_requests(count, pictures=True):
    contents = [
        [*[sign("STOP")] * (seed % 3 * pictures), text("What is it? " * (1 + seed // 4))] for seed in range(count)
    ]
    return [
        request_body(content, seed=seed, temperature=seed % 4 / 2, max_completion_tokens=2 + seed % 5)
        for seed, content in enumerate(contents)
    ]


@pytest.mark.parametrize(("family", "in_float32"), [*itertools.product(FAMILIES, (True, False)), ("lm", False)])
def test_a_reply_is_the_same_to_the_last_bit_in_any_batch(family, in_float32, tmp_path, monkeypatch, request):
    if in_float32:
        monkeypatch.setattr(embedded.cpu, "has_bfloat16", lambda: False)
    model = request.getfixturevalue("lm") if family == "lm" else load(str(tiny_model(tmp_path, family)))
    bodies = [*mixed_requests(4 if family == "lm" else 11, family != "lm"), request_body("Hi", temperature=-1)]
    seen = recorded_logits(model, monkeypatch)
    alone, logits = [answer_all(model, [body])[0] for body in bodies], dict(seen)
    for order, most_tokens in ((-1, 32_768), (1, 90)):
        seen.clear()
        monkeypatch.setattr(embedded, "_TOKENS_PER_BATCH", most_tokens)
        assert answer_all(model, bodies[::order]) == alone[::order]
        assert all(torch.equal(torch.stack(seen[seed]), torch.stack(own)) for seed, own in logits.items())
    assert [status for status, _ in alone] == [200] * len(logits) + [400]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_decodes_as_transformers_does(family, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded.cpu, "has_bfloat16", lambda: False)
    folder, results = str(tiny_model(tmp_path, family)), []
    for is_batched in (True, False):
        monkeypatch.setattr(embedded, "can_batch", lambda _, is_batched=is_batched: is_batched)
        seen = recorded_logits(model := load(folder), monkeypatch)
        results.append(
            (answer_all(model, mixed_requests(6)), torch.stack([one for seed in range(6) for one in seen[seed]]))
        )
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], atol=1e-5, rtol=1e-4)


def test_attention_per_head_is_torchs():
    query, key, value = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    for mask in (None, (torch.arange(9) < torch.tensor([9, 5])[:, None])[:, None, None].expand(2, 1, 9, 9)):
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3)
        attended, _ = embedded.cpu_inference._attend_per_head(None, query, key, value, mask, scaling=0.3)
        torch.testing.assert_close(attended, expected.transpose(1, 2))


def test_the_roles_of_one_model_share_its_batches(tmp_path, monkeypatch):
    sizes, step = [], embedded.Decoder.step
    monkeypatch.setattr(embedded.Decoder, "step", lambda *given: sizes.append(len(given[1])) or step(*given))
    name = f"default.name={tiny_model(tmp_path / 'model', 'qwen3_vl')}"

    async def work(client):
        await client.ready(*client.roles)
        torch.set_num_threads(1)
        requests = [Request("test", [f"What is {number}?"], 20, start_will_do=True) for number in range(10)]
        pairs = zip(itertools.cycle(client.roles), requests)
        return await together(client.ask(Counter(), role, request, str) for role, request in pairs)

    assert len(with_client(tmp_path, "embedded", work, name, roles=("reader", "writer"))) == 10
    assert max(sizes) == 8


def test_a_thinker_with_qwens_template_goes_on_from_one_open_think(lm, monkeypatch):
    monkeypatch.setattr(lm._processor, "chat_template", real_template("qwen3").read_text())
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "<think>\nWait,"}]
    body = request_body(None, messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert lm._tokenizer.decode(lm._admit(body).prompt).endswith("<|im_start|>assistant\n<think>\nWait,")


@pytest.mark.slow
def test_a_loop_is_stopped_early(lm):
    endless = schema({"type": "array", "items": {"const": "the same row of the same table again"}, "minItems": 500})
    _, reason, usage = ask(lm, "Go on.", response_format=endless, max_completion_tokens=1000)
    assert reason == "repetition" and usage["completion_tokens"] < 1000


def test_the_context_clamps_the_cap_and_refuses_a_longer_prompt(small_lm, tmp_path):
    model = load(altered(small_lm, tmp_path / "short", "config.json", max_position_embeddings=40))
    _, reason, usage = ask(model, "Tell a long story.", max_completion_tokens=10**6)
    assert reason == "length" and usage["prompt_tokens"] + usage["completion_tokens"] == 40
    status, reply = send(model, "word " * 40)
    assert status == 400 and "maximum context length is 40" in reply["error"]["message"]


def test_template_arguments_reach_the_template(small_lm, tmp_path):
    template = "{{ raise_exception('It said ' + word) }}"
    model = load(altered(small_lm, tmp_path / "strict", "tokenizer_config.json", chat_template=template))
    status, reply = send(model, "Hello", chat_template_kwargs={"word": "no"})
    assert (status, reply["error"]["message"]) == (400, "It said no")


@pytest.mark.parametrize(
    ("model", "content", "fields", "message"),
    [
        ("lm", [sign("A")], {}, "reads text only"),
        ("vlm", [image("data:image/png;base64,AAAA")], {}, "Failed to load image"),
        ("vlm", [image("page.png")], {}, "data URLs only"),
        ("vlm", [sign("A"), text("word " * 8150)], {}, "maximum context length"),
        ("vlm", "Hello", {"messages": []}, "messages"),
        ("vlm", "Hello", {"temperature": -1}, "temperature"),
        ("vlm", "Hello", {"continue_final_message": True}, "add_generation_prompt"),
        ("vlm", "Hello", {"response_format": schema({"type": "colour"})}, "JSON schema"),
    ],
)
def test_a_bad_request_gets_400(model, content, fields, message, request):
    status, reply = send(request.getfixturevalue(model), content, **fields)
    assert status == 400 and message in reply["error"]["message"]


def test_a_model_that_cannot_be_used_is_named_in_one_sentence(small_lm, tmp_path):
    no_chat = altered(small_lm, tmp_path / "base", "tokenizer_config.json", chat_template=None)
    code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    for name, revision, message in [
        ("nobody/nothing", None, "local cache"),
        ("./no/such folder", None, "not a folder"),
        (small_lm, "no-such-branch", "at revision no-such-branch"),
        (no_chat, None, "no chat template"),
        (altered(small_lm, tmp_path / "own", "config.json", **code), None, "custom code"),
    ]:
        with pytest.raises(UserError, match=message) as caught:
            EmbeddedModel(name, revision)
        assert name in str(caught.value) and "\n" not in str(caught.value)
