"""`jori.run` with real engines: twice in one process, inside an event loop, and with plugins that the nodes lack."""

import asyncio
import os
import shutil
import signal
import sys

import pytest

import jori
from tests.helpers import EXAMPLE, article, document, write_jsonl
from tests.model_server import ModelServer
from tests.plugin_runs import CAPTIONING, URL_FILTER, rows, verdicts, write_plugin
from tests.processes import spawn, wait_until
from tests.ray_nodes import can_mount, ray_cluster

pytestmark = pytest.mark.integration

FROM_A_DATA_FILE = """
from pathlib import Path
with open("words.txt") as file:
    WORDS = file.read().split()

@jori.signal(max=0)
def listed_words(sample):
    assert not Path(__file__).exists()
    return sum(word in sample.id for word in WORDS)
"""


@pytest.mark.skipif(not can_mount(), reason="hiding a folder from the nodes needs a mount namespace")
def test_both_examples_run_from_one_process_on_nodes_that_lack_their_files(tmp_path, monkeypatch):
    (hidden := tmp_path / "hidden").mkdir()
    monkeypatch.chdir(hidden)
    (hidden / "words.txt").write_text("tomatoes")
    plugins = [shutil.copy(URL_FILTER, "."), write_plugin(hidden / "words.py", FROM_A_DATA_FILE)]
    broken = write_plugin(hidden / "broken.py", "@jori.signal\ndef f(sample):\n    return {}[sample.id]")

    with (
        ray_cluster(0, 2, hidden=hidden) as nodes,
        ModelServer(lambda call: f"A picture of {call.size} pixels.") as server,
    ):
        for name, value in nodes.environment.items():
            monkeypatch.setenv(name, value)
        handlers, environment = signal.getsignal(signal.SIGTERM), dict(os.environ)
        filtered = jori.run("interleaved", source=EXAMPLE, output=tmp_path / "web", settings={"plugins": plugins})

        async def notebook_cell():
            settings = {"plugins": shutil.copy(CAPTIONING, "."), "models.default": {"url": server.url, "name": "small"}}
            return jori.run("captioning", EXAMPLE / "images", output=tmp_path / "captions", settings=settings)

        captions = asyncio.run(notebook_cell())
        with pytest.raises(jori.RunError, match=r"f failed on the record 'kimchi-stew|broken.py, line 4: return"):
            jori.run("interleaved", EXAMPLE, output=tmp_path / "web", settings={"plugins": [broken]})
        assert (signal.getsignal(signal.SIGTERM), dict(os.environ)) == (handlers, environment)

    assert filtered.manifest.stages[-1].reasons == {"blocked_url": 1, "listed_words": 1}
    assert jori.open(tmp_path / "web").manifest.version == filtered.manifest.version
    assert verdicts(captions) == {"cut-short.jpg": ("images", "broken_image")} and len(server.calls) == 14
    assert "A picture of (320, 240) pixels." in [row["messages"][1]["content"] for row in rows(captions)]


SCRIPT = """
import sys, jori
try:
    jori.run("interleaved", "in.jsonl", output="out", settings={"plugins": "slow.py", "images.min_images": 0})
except KeyboardInterrupt:
    out = jori.run("interleaved", "in.jsonl", output="out", settings={"images": {"min_images": 0}})
    print(out.manifest.work.measured, len(out.table()))
"""


def test_an_interrupted_script_goes_on_with_its_own_engines_and_leaves_nothing_running(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [document(n, article(n)) for n in range(5)])
    started = f"open({str(tmp_path / 'started')!r}, 'w')"
    slow = f"import time\n@jori.signal\ndef slow(sample):\n    {started}\n    time.sleep(300)"
    write_plugin(tmp_path / "slow.py", slow)
    process, family = spawn([sys.executable, "-c", SCRIPT], cwd=tmp_path)
    wait_until((tmp_path / "started").exists)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=400)
    assert (process.returncode, stdout) == (0, "0 5\n"), stderr
    wait_until(lambda: not family(), 20)
