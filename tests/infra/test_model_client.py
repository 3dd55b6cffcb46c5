"""The model client against scripted servers."""

import asyncio
import itertools
import socket
import threading
import time
from collections import Counter

import pytest
from aiohttp import web
from pydantic import BaseModel

from jori.infra import storage
from jori.infra.concurrency import Limiter, run_loop, together
from jori.infra.errors import RunError, UserError
from jori.infra.models import replies, service
from jori.infra.models.client import model_client
from jori.infra.models.hosting import Hosting
from jori.infra.models.requests import Picture, Request
from jori.infra.models.roles import choose_roles
from jori.infra.models.service import BadReply
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.schemas.pdf import PdfSettings
from tests.helpers import photo
from tests.model_server import ModelServer, error, reply


def models(*assignments):
    return load_settings(PdfSettings, None, [f"models.{one}" for one in assignments]).models


def with_client(output, url, work, *assignments, roles=("reader",)):
    settings = models(f"default.url={url}", "default.name=small", *assignments)

    async def main():
        async with model_client(str(output), settings, choose_roles(settings, roles), InProcess(), Hosting()) as client:
            return await work(client)

    return run_loop(main())


def picture(seed, loads=None):
    async def load():
        (loads if loads is not None else []).append(seed)
        return photo(40, 40, seed=seed)

    return Picture(f"{seed:032x}", load)


def ask_all(output, url, questions, *assignments):
    """Each question's reply, or the reason why it has none."""

    async def ask(client, parts):
        try:
            return await client.ask(Counter(), "reader", Request("test", parts, 50), str)
        except BadReply as bad:
            return f"rejected: {bad.reason}"

    every = [one if isinstance(one, list) else [one] for one in questions]
    return with_client(output, url, lambda client: together(ask(client, parts) for parts in every), *assignments)


def echo(call):
    return call.text.upper()


def numbered(count):
    return [f"q{number}" for number in range(count)]


def test_the_default_fills_every_role_but_the_verifier():
    settings = models("default.url=http://a:1", "default.name=m", "writer.name=w")
    roles = choose_roles(settings, ["reader", "writer"])
    assert [(role.url, role.name) for role in roles.values()] == [(["http://a:1/v1"], "m"), (["http://a:1/v1"], "w")]
    with pytest.raises(UserError, match=r"No model is set for the verifier(.|\n)*models.verifier.url=embedded"):
        choose_roles(settings, ["verifier"])


def test_one_servers_key_is_not_sent_to_another():
    settings = models("default.url=http://a:1", "default.name=m", "default.api_key_env=A", "writer.url=http://b:1")
    assert [role.api_key_env for role in choose_roles(settings, ["reader", "writer"]).values()] == ["A", None]


@pytest.mark.parametrize("url", ["http://u:s3cret@a/v1", "http://a/v1?key=s3cret", "a:8000", "embeded"])
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(UserError, match="url") as caught:
        choose_roles(models(f"default.url={url}", "default.name=m"), ["reader"])
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("urls", ["http://a:1,http://b:1/v1/", "[http://b:1/v1/chat/completions, 'http://a:1/']"])
def test_replicas_as_people_write_them(urls):
    role = choose_roles(models(f"default.url={urls}", "default.name=m"), ["reader"])["reader"]
    assert role.url == ["http://a:1/v1", "http://b:1/v1"]


def test_a_wrong_url_key_or_model_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RIGHT", "right-key")
    monkeypatch.setenv("WRONG", "wrong-key")
    with ModelServer(echo, key="right-key") as server:
        for url, assignments, message in [
            (server.url, [], "wants an API key"),
            (server.url, ["default.api_key_env=WRONG"], r"refuses the API key in \$WRONG"),
            (server.url, ["default.api_key_env=UNSET"], "must name an environment variable"),
            (
                server.url,
                ["default.api_key_env=RIGHT", "default.name=smol"],
                "no model with the name 'smol'.*small, large",
            ),
            (server.url + "2", ["default.api_key_env=RIGHT"], "Check its url"),
        ]:
            with pytest.raises(UserError, match=message):
                ask_all(tmp_path, url, ["q"], *assignments)
        assert not server.calls
        assert ask_all(tmp_path, server.url, ["q"], "default.api_key_env=RIGHT") == ["Q"]
    with pytest.raises(UserError, match="cannot be reached"):
        ask_all(tmp_path, server.url, ["new"])


def test_no_reply_is_paid_for_twice_whatever_the_url(folder):
    loads = []
    with ModelServer(echo) as first, ModelServer(echo) as second:
        questions = [*numbered(5), "q0", [picture(1, loads), "a"], [picture(1, loads), "b"]]
        answers = ask_all(folder, first.url, questions)
        assert answers[5:] == ["Q0", "A", "B"] and len(first.calls) == 7
        loads.clear()
        assert ask_all(folder, second.url, [[picture(1, loads), "b"], "q3"]) == ["B", "Q3"]
        assert not second.calls and not loads
        for change in ("default.revision=2", "default.name=large", "default.extra={top_k: 1}"):
            ask_all(folder, second.url, ["q3"], change)
        ask_all(folder, second.url, [[picture(2), "b"], [picture(1), "c"]])
        assert len(second.calls) == 5
        assert (
            ask_all(folder, second.url, [[picture(1), text] for text in "abc"]) == [*"ABC"] and len(second.calls) == 5
        )


def test_a_log_that_a_kill_cut_short_loses_only_its_last_reply(tmp_path):
    questions = [[picture(1), text] for text in "abc"]
    with ModelServer(echo) as server:
        ask_all(tmp_path, server.url, questions)
        (log,) = tmp_path.glob("cache/replies/*/*")
        log.write_bytes(log.read_bytes()[:-9])
        for _ in range(2):
            assert ask_all(tmp_path, server.url, questions) == [*"ABC"] and len(server.calls) == 4


def test_s3_logs_are_written_while_the_run_goes_on(bucket, monkeypatch):
    monkeypatch.setattr(replies, "FLUSH_SECONDS", 0.05)

    async def work(client):
        await client.ask(Counter(), "reader", Request("test", ["q"], 50), str)
        async with asyncio.timeout(20):
            while not await asyncio.to_thread(storage.list_files, f"{bucket}/cache/replies"):
                await asyncio.sleep(0.05)
        return True

    with ModelServer(echo) as server:
        assert with_client(bucket, server.url, work)


def test_a_store_that_cannot_keep_replies_stops_the_asking(bucket, monkeypatch):
    def refuse(path, *_):
        raise PermissionError(13, "denied", path)

    monkeypatch.setattr(replies, "FLUSH_SECONDS", 0.05)
    monkeypatch.setattr(storage, "write", refuse)
    with ModelServer(echo, seconds=0.05) as server, pytest.raises(PermissionError):
        ask_all(bucket, server.url, numbered(200), "concurrency=1")
    assert len(server.calls) < 200


def test_429_then_502_then_a_reply(tmp_path):
    page = web.Response(status=502, text="<html>Bad gateway</html>", content_type="text/html")
    answers = iter([error(429, "slow down", **{"Retry-After": "1"}), page, "fine"])
    with ModelServer(lambda call: next(answers)) as server:
        assert ask_all(tmp_path, server.url, ["q"]) == ["fine"]
    assert len(server.calls) == 3 and server.calls[1].arrived - server.calls[0].arrived >= 1


@pytest.mark.parametrize(
    "failure",
    [
        lambda: error(500),
        lambda: error(503),
        lambda: error(429, "quota"),
        lambda: reply("half", "abort"),
        lambda: web.Response(text="<html>Sign in</html>"),
    ],
)
def test_an_outage_fails_the_run_and_keeps_what_was_answered(folder, failure):
    served = itertools.count()
    with (
        ModelServer(lambda call: echo(call) if next(served) < 10 else failure()) as server,
        pytest.raises(RunError, match=f"reader's server at {server.url} has not answered"),
    ):
        ask_all(folder, server.url, numbered(50), "patience=0.3")
    with ModelServer(echo) as server:  # another, since the first may still be taking in requests of the failed run
        assert ask_all(folder, server.url, numbered(50)) == [one.upper() for one in numbered(50)]
        assert len(server.calls) == 40


def test_a_server_that_dies_and_returns_costs_nothing(tmp_path):
    def restart():
        server.stop()
        time.sleep(0.5)
        server.start()

    def script(call):
        if len(server.calls) == 10:
            threading.Thread(target=restart).start()
        return echo(call)

    with ModelServer(script, seconds=0.02) as server:
        assert ask_all(tmp_path, server.url, numbered(40), "concurrency=4") == [one.upper() for one in numbered(40)]
    assert len(server.calls) <= 44


@pytest.mark.integration
def test_a_frozen_server_is_down_but_a_slow_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "SECONDS_TO_CONNECT", 1)
    thaw = threading.Event()
    with ModelServer(echo, seconds=1) as server:
        assert ask_all(tmp_path, server.url, ["slow"], "patience=0.2") == ["SLOW"]
        server.script = lambda call: str(thaw.wait(30))
        with pytest.raises(RunError, match="has not answered"):
            ask_all(tmp_path, server.url, ["frozen"], "patience=0.2")
        thaw.set()


@pytest.mark.parametrize(("status", "reason"), [(500, "server_error"), (504, "server_error"), (403, "refused")])
def test_a_request_that_alone_breaks_the_server_costs_only_its_record(tmp_path, status, reason):
    with ModelServer(lambda call: error(status) if "poison" in call.text else echo(call)) as server:
        assert ask_all(tmp_path, server.url, ["a", "poison"], "patience=0.3") == ["A", f"rejected: {reason}"]


@pytest.mark.parametrize("message", ["At most 1 image(s) may be provided", "maximum context length is 16 tokens"])
def test_a_refusal_of_every_such_request_blames_no_data(tmp_path, message):
    with ModelServer(lambda call: error(400, message) if len(call.urls) > 1 else "ok") as server:
        with pytest.raises(RunError, match="refuses this kind of request") as caught:
            ask_all(tmp_path, server.url, [[picture(1), picture(2), "q"]])
        assert message in str(caught.value)


def test_a_refusal_of_one_record_is_not_repeated(tmp_path):
    with ModelServer(lambda call: error(400, "content policy") if "odd" in call.text else echo(call)) as server:
        assert ask_all(tmp_path, server.url, ["odd 1", "a", "odd 2"]) == ["rejected: refused", "A", "rejected: refused"]
    assert sum("odd" in call.text for call in server.calls) == 2


def test_an_outage_that_shows_as_400_blames_no_data(tmp_path):
    def script(call):
        return error(400, "credit balance is too low") if len(server.calls) > 3 or "odd" in call.text else echo(call)

    with ModelServer(script) as server, pytest.raises(RunError, match="credit balance"):
        ask_all(tmp_path, server.url, ["odd", *numbered(5)], "concurrency=1")


def test_a_server_that_fails_on_every_large_image_blames_no_data(tmp_path):
    large = Picture.of("0" * 32, photo(400, 400))
    with ModelServer(lambda call: error(500, "out of memory") if call.size[0] > 100 else "ok") as server:
        with pytest.raises(RunError, match="out of memory"):
            ask_all(tmp_path, server.url, [[large, "q"]], "patience=0.3")
        assert server.calls


def test_a_model_that_never_gives_a_usable_reply_stops_the_run(tmp_path):
    with ModelServer(lambda call: reply("cut", "length")) as server:
        with pytest.raises(RunError, match="no usable reply for its first 20 records"):
            ask_all(tmp_path, server.url, numbered(30))
        assert set(ask_all(tmp_path, server.url, numbered(30), "give_up_after=null")) == {"rejected: cut_off"}


def test_waits_that_the_server_asks_for_do_not_use_up_the_patience(tmp_path):
    answers = iter([*(error(429, **{"Retry-After": "0.3"}) for _ in range(3)), "fine"])
    with ModelServer(lambda call: next(answers)) as server:
        assert ask_all(tmp_path, server.url, ["q"], "patience=0.3") == ["fine"]


@pytest.mark.parametrize(
    ("said", "finish", "text"),
    [
        ("Let me see.\n</think>\n\n# Title", "stop", "# Title"),
        ("It writes <think> and </think>.", "eos", "It writes <think> and </think>."),
        ("whole", None, "whole"),
    ],
)
def test_replies_as_other_servers_give_them(tmp_path, said, finish, text):
    with ModelServer(lambda call: reply(said, finish)) as server:
        assert ask_all(tmp_path, server.url, ["q"]) == [text]


def test_a_higher_cap_asks_again_only_for_what_was_cut(tmp_path):
    def script(call):
        return reply("cut", "length") if call.text == "long" and call.body["max_completion_tokens"] < 60 else "whole"

    async def work(client):
        return await together(
            client.ask(Counter(), "reader", Request("test", [text], 99), str) for text in ("long", "a")
        )

    with ModelServer(script) as server:
        assert ask_all(tmp_path, server.url, ["long", "a"], "attempts=1") == ["rejected: cut_off", "whole"]
        assert with_client(tmp_path, server.url, work) == ["whole"] * 2 and len(server.calls) == 3


def test_a_key_is_checked_even_where_the_list_of_models_is_public(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "wrong")
    refusal = [{"error": {"message": "API key not valid"}}]
    with ModelServer(lambda call: web.json_response(refusal, status=400)) as server:
        with pytest.raises(UserError, match=r"refuses the API key in \$KEY .*not valid"):
            with_client(tmp_path, server.url, lambda client: client.ready("reader"), "default.api_key_env=KEY")
        assert len(server.calls) == 1


def test_a_role_without_a_limit_does_not_hold_back_its_server(tmp_path):
    async def work(client):
        await together(client.ask(Counter(), "reader", Request("t", [text], 50), str) for text in numbered(100))

    with ModelServer(echo, seconds=1) as server:
        own = f"verifier.url={server.url}", "verifier.name=large", "default.concurrency=100"
        with_client(tmp_path, server.url, work, *own, roles=("reader", "verifier"))
    assert server.most_in_flight > 64


def test_settings_as_people_type_them():
    role = models(
        "default.extra.seed=null", "default.extra.a.b=1", "default.gpus=0,1", "default.vllm_args=[--len, 8]"
    ).default
    assert (role.extra, role.gpus, role.vllm_args) == ({"seed": None, "a": {"b": 1}}, [0, 1], ["--len", "8"])


@pytest.mark.parametrize("key", ["sk-proj-SECRET", "hf_SECRETabc"])
def test_a_key_in_place_of_its_variable_is_refused_without_quoting_it(key):
    with pytest.raises(UserError, match="never the key") as caught:
        models(f"verifier.api_key_env={key}")
    assert "SECRET" not in str(caught.value)


def test_concurrency_holds_across_roles_and_replicas(tmp_path):
    async def work(client):
        jobs = itertools.product(client.roles, numbered(40))
        await together(client.ask(Counter(), role, Request("t", [role + text], 50), str) for role, text in jobs)

    flying = Counter()

    async def script(call):
        flying["now"] += 1
        flying["most"] = max(flying["most"], flying["now"])
        await asyncio.sleep(0.05)
        flying["now"] -= 1
        return "ok"

    with ModelServer(script) as a, ModelServer(script) as b, ModelServer(script) as c:
        own = f"verifier.url={c.url}", "verifier.name=large", "verifier.concurrency=2"
        with_client(tmp_path, f"{a.url},{b.url}", work, "concurrency=8", *own, roles=("reader", "writer", "verifier"))
    assert flying["most"] == 8 and c.most_in_flight == 2
    assert len(a.calls) + len(b.calls) == 80 and min(len(a.calls), len(b.calls)) > 20


def test_requests_about_one_image_go_to_one_replica(tmp_path):
    async def work(client):
        for seed, text in itertools.product(range(12), "abc"):
            await client.ask(Counter(), "reader", Request("test", [picture(seed), text], 50), str)

    with ModelServer(echo) as a, ModelServer(echo) as b:
        with_client(tmp_path, f"{a.url},{b.url}", work)
    assert a.calls and b.calls and not {call.urls[0] for call in a.calls} & {call.urls[0] for call in b.calls}


def test_the_other_replica_takes_over(tmp_path):
    with ModelServer(echo) as sound, ModelServer(lambda call: error(500)) as broken:
        answers = ask_all(tmp_path, f"{sound.url},{broken.url}", numbered(30), "concurrency=4", "patience=0.5")
    assert answers == [one.upper() for one in numbered(30)] and 0 < len(broken.calls) <= 4


class Count(BaseModel):
    why: str = ""
    count: int


def test_structured_replies_are_asked_for_strictly_and_validated(tmp_path):
    answers = iter(['{"count": "many"}', "three", '<think>hm</think>\n```json\n{"count": 3, "more": 1}\n```'])
    bill = Counter()
    with ModelServer(lambda call: next(answers)) as server:
        counted = with_client(
            tmp_path,
            server.url,
            lambda client: client.ask_for(bill, "reader", Request("count", ["How many?"], 50), Count),
            "default.extra={temperature: null, top_k: 5}",
        )
    assert counted == Count(count=3)
    assert bill == {"reader/count/calls": 3, "reader/count/input_tokens": 300, "reader/count/output_tokens": 30}
    body = server.calls[0].body
    assert set(body) == {"model", "messages", "seed", "max_completion_tokens", "response_format", "top_k"}
    schema = body["response_format"]["json_schema"]["schema"]
    assert schema["required"] == ["why", "count"] and schema["additionalProperties"] is False


def test_a_proxy_is_not_asked_about_loopback(tmp_path, monkeypatch):
    with socket.socket() as closed, ModelServer(echo) as server:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert ask_all(tmp_path, server.url, ["q"]) == ["Q"]


def test_a_gate_keeps_order_and_its_bound_and_stops_at_a_failure():
    started, flying = [], Counter()

    async def call(item):
        started.append(item)
        flying["now"] += 1
        flying["most"] = max(flying["most"], flying["now"])
        await asyncio.sleep(0.001 * (item % 3))
        flying["now"] -= 1
        return 1 / (item - 500)

    async def two_maps():
        gate = Limiter(4)
        return await together([gate.map(call, range(20)), gate.map(call, range(20, 40))])

    assert run_loop(two_maps()) == [[1 / (item - 500) for item in range(start, start + 20)] for start in (0, 20)]
    assert started == list(range(40)) and flying["most"] == 4
    with pytest.raises(ZeroDivisionError):
        run_loop(Limiter(4).map(call, range(490, 10_000)))
    assert max(started) < 520
