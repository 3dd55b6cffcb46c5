"""`jori run` as users start it: a process of its own, with real engines."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from jori.infra import storage
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, read_result, write_jsonl
from tests.processes import finish, start, wait_until
from tests.seaweed import free_ports

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One file that takes many tasks, and the rows that it should give."""
    folder = tmp_path_factory.mktemp("corpus")
    source = write_jsonl(folder / "in/all.jsonl", [document(n, article(n % 5000, 12)) for n in range(6000)])
    return source, curate(source, folder / "out", TEXT_ONLY)


MANY_SHARDS = ("--set", TEXT_ONLY, "--set", "shard_mb=0.1")


def test_a_run_stays_on_loopback_and_leaves_nothing_behind(tmp_path):
    (home := tmp_path / "home").mkdir()
    (temporary := tmp_path / "tmp").mkdir()
    process, family = start(EXAMPLE, tmp_path / "out", HOME=str(home), TMPDIR=str(temporary), XDG_CACHE_HOME="")
    addresses, programs = set(), set()
    while process.poll() is None:
        for member in family():
            with suppress(psutil.Error):
                programs.update(member.cmdline()[:3])
                addresses.update(end.ip for c in member.net_connections() for end in (c.laddr, c.raddr) if end)
        time.sleep(0.1)
    manifest = finish(process)

    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert any(name.endswith("raylet") for name in programs)
    assert not any(name.endswith("dashboard.py") for name in programs)  # it would ask the cloud who it is
    wait_until(lambda: not family(), 2)
    assert [path.name for path in home.iterdir()] == [".cache"] and not list(temporary.iterdir())
    assert manifest == json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["format"] == 1 and manifest["stages"][0] | {"name": "read", "in": 17} == manifest["stages"][0]
    assert read_result(tmp_path / "out")[1:] == curate(EXAMPLE, tmp_path / "plain")[1:]


@pytest.mark.parametrize(
    ("stop", "status", "workers"), [(signal.SIGINT, 130, 1), (signal.SIGTERM, 130, 2), (signal.SIGKILL, -9, 2)]
)
def test_a_stopped_run_leaves_no_process_and_resumes_to_the_same_rows(corpus, tmp_path, stop, status, workers):
    source, expected = corpus
    process, family = start(source, tmp_path, *MANY_SHARDS)
    wait_until(lambda: len(list(tmp_path.glob("cache/signals/*.arrow"))) >= 10)
    # A terminal sends Ctrl-C to the whole group; kill names one process.
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == status and "Traceback" not in stderr
    wait_until(lambda: not family(), 5)
    assert not (tmp_path / "manifest.json").exists()

    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/signals/*.arrow")}
    manifest = finish(
        start(source, tmp_path, *MANY_SHARDS, "--set", f"workers={workers}", PYTHONHASHSEED=str(stop.value))[0]
    )
    assert read_result(tmp_path)[1:] == expected[1:]
    assert manifest["work"]["measured"] < 6000 - 10 * len(finished)
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in finished.items())


def test_a_worker_killed_while_it_writes_costs_no_row_and_doubles_none(corpus, tmp_path):
    source, expected = corpus
    process, family = start(source, tmp_path, *MANY_SHARDS)
    wait_until(lambda: any(tmp_path.glob("cache/signals/*.arrow")))
    workers = [member for member in family() if member.name().startswith(("ray::run_call", "ray::IDLE"))]
    wait_until(lambda: any(tmp_path.glob("versions/*/kept/*.parquet")))
    assert workers and not (tmp_path / "manifest.json").exists()
    for worker in workers:
        worker.kill()
    finish(process)
    assert read_result(tmp_path)[1:] == expected[1:]


def test_a_file_found_unreadable_in_mid_run_gets_one_message_and_changes_nothing(tmp_path):
    for shard in range(20):
        write_jsonl(tmp_path / f"in/{shard:02}.jsonl", [document(shard, article(shard))])
    good = curate(tmp_path / "in", tmp_path / "out", TEXT_ONLY)
    for shard in range(20):
        (tmp_path / f"in/{shard:02}.jsonl").touch()
    (tmp_path / "in/z.parquet").write_text("not a table")
    process, _ = start(tmp_path / "in", tmp_path / "out", "--set", TEXT_ONLY)
    stdout, stderr = process.communicate(timeout=180)
    reading, message = stderr.splitlines()
    assert (process.returncode, stdout) == (2, "") and reading.startswith("Reading")
    assert "z.parquet is damaged" in message and read_result(tmp_path / "out") == good


def test_from_and_to_a_real_s3_server(real_bucket, tmp_path):
    for path in filter(Path.is_file, EXAMPLE.rglob("*")):
        storage.write(f"{real_bucket}/in/{path.relative_to(EXAMPLE)}", path.read_bytes())
    manifest = finish(start(f"{real_bucket}/in", f"{real_bucket}/out")[0])
    remote, local = read_result(f"{real_bucket}/out"), curate(EXAMPLE, tmp_path)
    assert str(remote[1:]) == str(local[1:]).replace(str(EXAMPLE), f"{real_bucket}/in")
    assert storage.stat(f"{real_bucket}/out/{manifest['report']}")
    assert not storage.list_files(f"{real_bucket}/out/cache/scratch")


def test_a_named_prefect_server_records_the_run_with_its_steps_and_funnel(tmp_path):
    (port,) = free_ports(1)
    api = f"http://127.0.0.1:{port}/api"
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        "prefect.server.api.server:create_app",
        "--port",
        str(port),
    ]
    settings = {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_UI_ENABLED": "0"}

    def stored(kind):
        with suppress(httpx.TransportError):
            return httpx.post(f"{api}/{kind}/filter").json()

    with subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: stored("flows") == [])
            finish(start(EXAMPLE, tmp_path / "out", PREFECT_API_URL=api)[0])
            assert [run["state_type"] for run in stored("flow_runs")] == ["COMPLETED"]
            (funnel,) = (one for one in stored("artifacts") if one["key"] == "interleaved-funnel")
            assert json.loads(funnel["data"])[0] == {"name": "read", "in": 17, "rejected": 1}
            wait_until(
                lambda: {"measure_documents", "commit"} <= {t["name"].split("-")[0] for t in stored("task_runs")}
            )
        finally:
            server.kill()


def test_installed_elsewhere_it_runs_from_a_folder_with_modules_of_its_own(tmp_path):
    shutil.copytree(CHECKOUT / "jori", tmp_path / "project/jori", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "LICENSE", "README.md"):
        shutil.copy(CHECKOUT / name, tmp_path / "project")
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, tmp_path / "project"], check=True)

    work = shutil.copytree(EXAMPLE, tmp_path / "work/data").parent
    (work / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py", "infra.py", "jori.py", "numba.py"):
        (work / name).write_text("raise SystemExit('a module of the user was imported')")
    manifest = finish(start("data", "out", command=[site / "bin/jori"], cwd=work, PYTHONPATH=str(site))[0])
    assert manifest["tables"]["kept"]["rows"] == 8 and (work / "out" / manifest["report"]).is_file()
    assert list(site.glob("jori/tasks/data/text/__pycache__/*.nbi"))  # the workers ran this copy


@pytest.mark.slow
def test_a_raylet_that_takes_longer_than_ray_expects_is_waited_for(tmp_path):
    process, family = start(EXAMPLE, tmp_path)
    wait_until(lambda: any(member.name() == "raylet" for member in family()), pause=0.001)
    (raylet,) = [member for member in family() if member.name() == "raylet"]
    raylet.suspend()
    time.sleep(35)
    raylet.resume()
    assert finish(process)["tables"]["kept"]["rows"]


def test_a_prefect_that_does_not_answer_in_time_gives_one_message(tmp_path):
    impatient = {"PREFECT_API_REQUEST_TIMEOUT": "0.000001", "PREFECT_CLIENT_MAX_RETRIES": "0"}
    process, _ = start(EXAMPLE, tmp_path, "--set", "workers=1", **impatient)
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "Traceback" not in stderr and "does not answer" in stderr.splitlines()[-1]
