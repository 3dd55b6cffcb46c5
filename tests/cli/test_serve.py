"""One `jori serve`, used as a team would. The tests follow each other: the schedule starts with the server."""

import json
import re
import shutil
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from jori.infra import storage, versions
from jori.infra.settings import load_settings
from jori.schemas.interleaved import InterleavedSettings
from tests.conftest import use_s3
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, photo, read_result, write_jsonl
from tests.model_server import ModelServer
from tests.multi_image_runs import quiz, write_source
from tests.plugin_runs import CAPTIONING
from tests.processes import finish, set_flags, spawn, start, wait_until
from tests.ray_nodes import Cluster
from tests.served import Served
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.integration

SECRETS = {"AWS_SECRET_ACCESS_KEY": "aws-5ecret", "MODEL_KEY": "sk-5ecret", "RAY_AUTH_TOKEN": "5ec2e7" * 10}
NIGHTLY, BLOGS, COPY = "pipeline/nightly", "interleaved/blogs", "clean/copy"
SLOW = {"shard_mb": 0.001, "workers": 1, "images.min_images": 0}


def posts(numbers):
    return [document(number, article(number)) for number in numbers]


@pytest.fixture(scope="module")
def store(moto_endpoint):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield use_s3(monkeypatch, moto_endpoint)


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("served")
    write_jsonl(folder / "posts/0.jsonl", posts(range(12)))
    write_jsonl(folder / "many/all.jsonl", posts(range(3000)))
    web = {"flow": "interleaved", "source": "posts", "settings": {"images.min_images": 0}}
    train = {"model": tiny_model(folder / "model", "qwen3_vl"), "steps": 1, "packs_a_step": 1, "held_out.share": 0}
    own = {"preset": "english", "language": {"code": "ko"}, "quality.min_words": 30, "dedup.threshold": 0.9}
    settings = {"workers": 1, "curate": {"web": web}, "train": train | {"max_length": 128}}
    deployments = {
        "nightly": {"flow": "pipeline", "output": "out/nightly", "settings": settings, "cron": "* * * * * */4"},
        "blogs": {"flow": "interleaved", "source": str(EXAMPLE), "output": "out/blogs", "settings": own},
        "yearly": {"flow": "interleaved", "source": "posts", "output": "out/yearly", "cron": "0 0 29 2 *"},
    }
    deployments["yearly"]["timezone"] = "Asia/Seoul"
    shutil.copy(CAPTIONING, folder)
    served = Served(folder, deployments, [CAPTIONING.name], **SECRETS)
    try:
        served.start()
        yield served
    finally:
        served.close()


@pytest.fixture(scope="module")
def served(scheduled):
    """The same, with its schedule paused."""
    scheduled.client.post(f"/deployments/{scheduled.deployment(NIGHTLY)['id']}/pause_deployment").raise_for_status()
    return scheduled


def blog_settings(*changes):
    own = ["preset=english", "language.code=ko", "quality.min_words=30", "dedup.threshold=0.9"]
    return load_settings(InterleavedSettings, None, [*own, *changes]).model_dump(mode="json")


def report_url(served, run, flow):
    return re.search(r"\((.+)\)", served.artifacts(run)[f"{flow}-report"])[1]


def test_a_schedule_redoes_only_what_is_new(scheduled):
    served, out = scheduled, f"{scheduled.folder}/out/nightly"

    def after(count):
        served.wait(lambda: len(served.runs(NIGHTLY, "Completed", "Failed", "Crashed")) >= count)
        assert not served.runs(NIGHTLY, "Failed", "Crashed"), served.log.read_text()
        return served.runs(NIGHTLY, "Completed")[count - 1], versions.current(out).version

    def stages(run):
        served.wait(lambda: any(one["name"].startswith("commit") for one in served.of_run("task_runs", run)))
        return [one["name"].split("-")[0] for one in served.of_run("task_runs", run)]

    (first, made), (second, same) = after(1), after(2)
    write_jsonl(served.folder / "posts/1.jsonl", posts(range(20, 23)))  # the next run takes seconds to start
    assert same == made and len(list(Path(out, "train/versions").iterdir())) == 1
    served.wait(lambda: served.runs(NIGHTLY, "Pending", "Running"))
    served.client.post(f"/deployments/{first['deployment_id']}/pause_deployment").raise_for_status()
    third, new = after(3)
    assert new != made and versions.current(f"{out}/web").work.measured == 3

    assert first["end_time"] < second["start_time"] and served.runs(NIGHTLY, "Skipped")
    parts = [served.subflows(run) for run in (first, second, third)]
    assert ["train_on_cluster" in stages(one["train"]) for one in parts] == [True, False, True]
    assert served.logged(parts[1]["web"], "measured 0;") and served.logged(parts[0]["train"], "Step 1 of 1: loss")
    page = served.client.get(url := report_url(served, third, "pipeline"))
    inside = [httpx.URL(url).join(link) for link in re.findall(r'href="(\.\./[^"]+)"', page.text)]
    assert [served.client.get(link).status_code for link in inside] == [200, 200]


@pytest.fixture(scope="module")
def page(chromium, served):
    """Logged in to Prefect's UI, which asks no other host for anything."""
    user, password = served.password.split(":")
    login = {"username": user, "password": password, "origin": f"http://127.0.0.1:{served.report_port}"}
    context, hosts = chromium.new_context(http_credentials=login), set()

    def stay_here(route):
        hosts.add(httpx.URL(route.request.url).host)
        route.abort()

    context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), stay_here)
    page = context.new_page()
    page.set_default_timeout(120_000)
    page.goto(served.url)
    page.get_by_placeholder("admin:pass").fill(served.password)
    page.get_by_role("button", name="Login").click()
    page.get_by_role("link", name="Deployments").first.wait_for()
    yield page
    context.close()
    assert not hosts


@pytest.fixture(autouse=True)
def idle_browser(request):
    """An open page of the UI keeps polling and drawing."""
    yield
    if "page" in request.fixturenames:
        request.getfixturevalue("page").goto("about:blank")


def choose_in_menu(page, served, run, action):
    page.goto(f"{served.url}/runs/flow-run/{run['id']}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=action).click()
    with page.expect_response(re.compile("/(set_state|resume)$")):
        page.get_by_role("dialog").or_(page.get_by_role("alertdialog")).get_by_role("button", name=action).last.click()
    page.goto("about:blank")


def test_in_a_browser_one_threshold_is_changed_and_the_report_opened(page, served):
    page.get_by_role("link", name="Deployments").first.click()
    page.get_by_role("link", name="blogs", exact=True).click()
    page.wait_for_url("**/deployments/deployment/*")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Custom run").click()
    label = page.get_by_text("min_words (Optional)", exact=True)
    field = label.locator("xpath=ancestor::div[fieldset][1]")
    assert "Fewest words. At least 0, at most 1,000,000,000." in field.inner_text()
    assert field.get_by_role("spinbutton").input_value() == "30"
    field.get_by_role("spinbutton").fill("120")
    page.get_by_label("output", exact=True).fill("out/blogs\n")
    page.get_by_role("button", name="Submit").click()
    page.get_by_role("button", name="View run").click()
    page.wait_for_url("**/runs/flow-run/*")
    run = {"id": httpx.URL(page.url).path.rpartition("/")[2]}
    assert served.ended(run)["type"] == "COMPLETED"
    page.reload()
    page.get_by_text("Completed", exact=True).first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    manifest = versions.current(f"{served.folder}/out/blogs")
    kept = f"Kept {manifest.tables['kept'].rows} of {manifest.stages[0].entered} documents."
    page.get_by_text(kept).nth(1).wait_for()
    assert served.artifacts(run).keys() == {"interleaved-funnel", "interleaved-report"}
    page.get_by_text("interleaved-report").click()
    page.get_by_role("link", name="Open the report").click()
    page.locator("#funnel").wait_for()

    assert manifest.version in page.url
    assert manifest.settings == blog_settings("quality.min_words=120")


@pytest.mark.parametrize(
    ("flow", "first"), [("pdf", "models.default.url"), ("gui", "models.first.url"), ("train", "model")]
)
def test_a_form_opens_with_what_must_be_filled_in(page, served, flow, first):
    page.goto(f"{served.url}/deployments/deployment/{served.deployment(f'{flow}/default')['id']}/run")
    page.get_by_label(first, exact=True).wait_for()
    assert page.locator("label").all_inner_texts()[1:4] == ["source", "output", first]


def test_a_duplicate_and_its_schedules_from_the_ui_run(page, served):
    """A later test finds them again after a restart."""
    page.goto(f"{served.url}/deployments/deployment/{served.deployment('clean/default')['id']}/duplicate")
    page.get_by_label("source", exact=True).fill(str(EXAMPLE.with_name("captions.jsonl")))
    page.get_by_label("output", exact=True).fill("out/cleaned")
    page.get_by_label("Name", exact=True).fill("copy")
    page.get_by_role("button", name="Save").click()
    page.get_by_text("Deployment created").wait_for()
    page.get_by_role("button", name="Schedule").first.click()
    page.get_by_role("dialog").get_by_label("Value").fill("100000")
    page.get_by_role("dialog").get_by_role("button", name="Save").click()
    served.wait(lambda: served.deployment(COPY)["schedules"])
    page.goto("about:blank")

    # Two that are due together. The second's output is refused, which takes no process.
    path, often = f"/deployments/{served.deployment(COPY)['id']}/schedules", {"cron": "* * * * * */2"}
    both = [{"schedule": often, "parameters": {"output": output}} for output in ("out/cleaned", "out/two\nlines")]
    added = served.client.post(path, json=both).raise_for_status().json()
    served.wait(lambda: served.runs(COPY, "Failed") and served.runs(COPY, "Pending", "Running", "Completed"))
    for schedule in added:
        served.client.delete(f"{path}/{schedule['id']}").raise_for_status()
    served.wait(lambda: not served.runs(COPY, "Pending", "Running"))
    assert served.runs(COPY, "Completed") and read_result(served.folder / "out/cleaned").kept
    assert served.errors(served.runs(COPY, "Failed")[0]) == ["The output must be one line of text."]


def test_param_sets_a_value_back_to_its_default_and_the_report_comes_from_s3(served, store):
    command = [sys.executable, "-m", "prefect", "deployment", "run", BLOGS, "--param", f"output={store}/out"]
    command += ["--param", 'settings={"quality": {"min_words": 50}, "sentences.min_sentences": 4}']
    process, _ = spawn(command, PREFECT_API_URL=f"{served.url}/api", PREFECT_API_AUTH_STRING=served.password)
    run = {"id": re.search(r"UUID: (\S+)", "".join(process.communicate(timeout=120)))[1]}
    assert served.ended(run)["type"] == "COMPLETED"
    manifest = versions.current(f"{store}/out")
    assert manifest.settings == blog_settings("quality.min_words=50", "sentences.min_sentences=4")

    url = report_url(served, run, "interleaved")
    assert served.client.get(url).content == storage.read(f"{store}/out/{manifest.report}")
    assert httpx.get(url).status_code == httpx.get(url, auth=("jori", "wrong")).status_code == 401
    others = [url.replace("report.html", "manifest.json"), url.replace(run["id"], served.deployment(BLOGS)["id"])]
    others.append(url.replace("/versions", "/%2E%2E/out/versions"))
    assert [served.client.get(other).status_code for other in others] == [404] * 3


def test_without_the_password_nothing_starts(served):
    path = f"{served.url}/api/deployments/{served.deployment(BLOGS)['id']}/create_flow_run"
    assert httpx.post(path, json={}).status_code == 401
    assert served.password.split(":")[1] not in served.greeting
    assert (served.folder / "state/jori").stat().st_mode & 0o077 == 0
    assert {one.laddr.ip for one in served.family()[0].net_connections() if one.status == "LISTEN"} == {"127.0.0.1"}


def test_a_reader_that_hangs_up_is_no_error(served):
    with socket.create_connection(("127.0.0.1", served.report_port)) as reader:
        reader.sendall(b"GET / HTTP/1.1\r\n")
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset, as from a browser
    assert httpx.get(f"http://127.0.0.1:{served.report_port}").status_code == 401  # the last test reads the log


def test_a_mistake_is_the_runs_message(served):
    run = served.ask(BLOGS, settings={"dedup.treshold": 0.5}).json()
    state = served.ended(run)
    assert (state["type"], state["message"]) == (
        "FAILED",
        "Unknown setting dedup.treshold. Did you mean dedup.threshold?",
    )
    assert served.errors(run) == [state["message"]]


def test_an_evaluation_shows_its_scores(served):
    source = write_source(
        served.folder / "quiz", [quiz(str(n), ["cat", "dog"], "AB"[n % 2], "Which?") for n in range(4)]
    )
    with ModelServer(lambda call: "A", key=SECRETS["MODEL_KEY"]) as server:
        model = {"models.default": {"url": server.url, "name": "small", "api_key_env": "MODEL_KEY"}}
        run = served.ask("evaluate/default", source=str(source), output="out/scores", settings=model).json()
        assert served.ended(run)["type"] == "COMPLETED"
    scores = json.loads(served.artifacts(run)["evaluate-scores"])
    assert [one["value"] for one in scores if (one["group"], one["metric"]) == ("all", "accuracy")] == [0.5]


def test_a_plugins_recipe_has_a_form_and_runs(served):
    assert "Fewest words." in json.dumps(served.deployment("captioning/default")["parameter_openapi_schema"])
    for width in (101, 102, 103):
        storage.write(f"{served.folder}/photos/{width}.jpg", photo(width, 100, seed=width))
    with ModelServer(lambda call: " ".join(["A", "red", "kite"][: call.size[0] - 100])) as server:
        settings = {"models.default": {"url": server.url, "name": "small"}, "length": {"min_words": 2}, "workers": 1}
        run = served.ask("captioning/default", source="photos", output="out/captions", settings=settings).json()
        assert (state := served.ended(run))["type"] == "COMPLETED", state["message"]
    _, kept, rejected, *_ = read_result(served.folder / "out/captions")
    assert [row["messages"][1]["content"] for row in kept] == ["A red", "A red kite"]
    assert [(row["id"], row["reason"]) for row in rejected] == [("101.jpg", "too_short")]
    assert "too_short" in served.client.get(report_url(served, run, "captioning")).text


def start_slow_run(served, output):
    run = served.ask("interleaved/default", source="many", output=str(output), settings=SLOW).json()
    served.wait(lambda: any(output.glob("cache/signals/*.arrow")) and served.of_run("artifacts", run))
    assert 0 <= served.of_run("artifacts", run)[0]["data"] < 100
    return run


def cancel_in_mid_run(served, run, output, cancel):
    """A second run waits for the same output, and gets its turn."""
    waiting = served.ask("interleaved/default", source="absent", output=str(output)).json()
    time.sleep(2)  # a round of the dispatcher
    assert served.state(waiting)["type"] == "SCHEDULED"
    cancel(run)
    assert served.ended(run)["type"] == "CANCELLED" and "absent" in served.ended(waiting)["message"]
    history = served.client.get("/flow_run_states/", params={"flow_run_id": run["id"]}).json()
    assert "CRASHED" not in [state["type"] for state in history] and not served.errors(run)
    served.wait(lambda: len(served.family()) == 1)
    assert not (output / "manifest.json").exists()


def test_pausing_and_cancelling_in_the_ui_end_the_private_ray_quietly(page, served):
    def measured():
        return len(list(output.glob("cache/signals/*.arrow")))

    run = start_slow_run(served, output := served.folder / "out/cancelled")
    choose_in_menu(page, served, run, "Pause")
    served.wait(lambda: len(served.family()) == 1)
    before = measured()
    assert served.state(run)["type"] == "PAUSED"
    choose_in_menu(page, served, run, "Resume")
    served.wait(lambda: measured() > before)
    cancel_in_mid_run(served, run, output, lambda run: choose_in_menu(page, served, run, "Cancel"))


@pytest.fixture(scope="module")
def cluster():
    with Cluster(None) as cluster:
        cluster.environment["RAY_AUTH_TOKEN"] = SECRETS["RAY_AUTH_TOKEN"]
        cluster.add(2)
        yield cluster


def test_killed_and_restarted_it_leaves_no_process_and_a_run_on_its_server_goes_on(served, cluster):
    source, output = served.folder / "many", served.folder / "out/many"
    address = f"http://{served.password}@127.0.0.1:{served.port}/api"
    flags = set_flags(TEXT_ONLY, "shard_mb=0.1")
    process, _ = start(source, output, *flags, PREFECT_API_URL=address, **cluster.environment)
    nightly = served.deployment(NIGHTLY)
    served.client.post(f"/deployments/{nightly['id']}/resume_deployment").raise_for_status()
    own = served.ask("interleaved/default", source="many", output="out/killed", settings=SLOW).json()
    served.wait(lambda: served.state(own)["type"] != "SCHEDULED" and served.runs(NIGHTLY, "Scheduled"))
    wait_until(lambda: any(output.glob("cache/signals/*.arrow")) or process.poll() is not None)
    assert process.poll() is None, process.communicate()[1]
    assert served.deployment("interleaved/yearly")["schedules"][0]["schedule"]["timezone"] == "Asia/Seoul"
    skipped = len(served.runs(NIGHTLY, "Skipped"))
    blogs, rare = f"/deployments/{served.deployment(BLOGS)['id']}", [{"schedule": {"cron": "0 0 29 2 *"}}]
    served.client.post(f"{blogs}/schedules", json=rare).raise_for_status()
    edited = served.deployment(BLOGS)["parameters"] | {"output": "out/edited"}
    served.client.patch(blogs, json={"parameters": edited}).raise_for_status()

    def from_the_ui():
        return [
            [served.deployment(name).get(key) for key in ("id", "parameters", "schedules")] for name in (BLOGS, COPY)
        ]

    before = from_the_ui()
    served.process.kill()
    assert not (output / "manifest.json").exists()
    served.wait(lambda: not served.family())
    expected = curate(source, served.folder / "plain", TEXT_ONLY)
    served.wait(lambda: (output / "manifest.json").exists())

    served.process.communicate()
    del served.deployments["yearly"], served.deployments["nightly"]["cron"]
    served.start(RAY_ADDRESS=cluster.environment["RAY_ADDRESS"])
    finish(process)
    assert read_result(output)[1:] == expected[1:]
    (run,) = served.find(
        "flow_runs", flow_runs={"deployment_id": {"is_null_": True}, "parent_task_run_id": {"is_null_": True}}
    )
    assert run["state_type"] == "COMPLETED" and served.logged(run, "Reading 1 file ")
    served.wait(lambda: [one["state_type"] for one in served.of_run("task_runs", run)] == ["COMPLETED"] * 6)
    assert served.client.get(report_url(served, run, "interleaved")).status_code == 200

    assert served.ended(own)["type"] == "CRASHED"
    served.wait(lambda: not served.runs(NIGHTLY, "Scheduled", "Late", "Pending", "Running"))
    assert (
        len(served.runs(NIGHTLY, "Skipped")) > skipped
        and "Starting" not in served.log.read_text()[served.logged_before :]
    )
    assert "id" not in served.deployment("interleaved/yearly") and not served.deployment(NIGHTLY)["schedules"]
    assert from_the_ui() == before


def test_cancelling_ends_the_work_on_a_named_cluster(served, cluster):
    def tasks():
        """Each worker is named after what it is running."""
        names = set()
        for member in psutil.Process(cluster.nodes[0].process.pid).children(recursive=True):
            with suppress(psutil.Error):
                names.add(member.name())
        return {name for name in names if re.match("ray::[a-z]", name)}

    run = start_slow_run(served, output := served.folder / "out/cancelled-there")
    wait_until(tasks)
    cancel_in_mid_run(served, run, output, served.cancel)
    served.wait(lambda: not tasks())
    assert cluster.nodes[0].process.poll() is None


def test_stopped_it_has_stored_no_secret(served, store):
    assert served.ask(BLOGS, source="s3://key:typed-5ecret@bucket/in").status_code == 409
    assert (
        served.ask("pdf/default", output="out", settings={"models.default.api_key_env": "sk-5ecret"}).status_code == 409
    )
    served.process.send_signal(signal.SIGTERM)
    assert served.process.wait(120) == 0, served.log.read_text()
    served.wait(lambda: not served.family())

    local = [path for name in ("out", "state") for path in (served.folder / name).rglob("*") if path.is_file()]
    stored = {str(path): path.read_bytes() for path in [*local, served.log] if path.name != "password"}
    stored |= {file.path: storage.read(file.path) for file in storage.list_files(store)}
    assert b"Reading 1 file" in b"".join(content for name, content in stored.items() if "prefect.db" in name)
    for secret in (*SECRETS.values(), "typed-5ecret", served.password.split(":")[1]):
        assert not [name for name, content in stored.items() if secret.encode() in content], secret
    assert "Traceback" not in (log := served.log.read_text()), log
