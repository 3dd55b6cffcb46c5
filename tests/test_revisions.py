"""Cache keys hold each step's revision. A change to its results must raise it, and no other edit costs work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jori
from tests.make_released_outputs import MODELS
from tests.model_server import ModelServer
from tests.revisions import RECORDED, digests, run_everything, unrevised


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("revisions")
    return folder, run_everything(folder)


def test_a_step_whose_results_changed_has_a_new_revision(made):
    recorded, now = json.loads(RECORDED.read_text()), digests(*made)
    assert unrevised(recorded, now) == [], "Raise these steps' revisions, or users would get stale results."
    assert now == recorded, "Record the new revisions: python -m tests.revisions"


def test_a_changed_result_is_noticed_unless_its_revision_was_raised():
    assert unrevised({"a": [1, "x"], "b": [1, "x"]}, {"a": [1, "y"], "b": [2, "y"], "c": [1, "z"]}) == ["a"]


RERUN = """
import json, sys, jori
from pathlib import Path
from tests.pdf_runs import run_flow
assert jori.EDITED
work = {}
for flow, (source, settings) in json.loads(sys.argv[2]).items():
    before = jori.open(Path(sys.argv[1], flow)).manifest.version
    manifest = run_flow(flow, source, Path(sys.argv[1], flow), *settings).manifest
    work[flow] = manifest.version == before, manifest.work.measured, manifest.work.model_calls
print(json.dumps(work))
"""


def test_editing_any_other_file_measures_nothing_again(made, tmp_path):
    folder, runs = made
    package = shutil.copytree(Path(jori.__file__).parent, tmp_path / "jori", symlinks=True)
    for file in package.rglob("*.py"):
        file.write_text(file.read_text() + "\nEDITED = True\n")
    for file in package.rglob("*.jinja"):
        file.write_text(file.read_text() + "{# edited #}")
    (tmp_path / "tests").symlink_to(Path(__file__).parent)
    with ModelServer(None, MODELS) as server:
        described = json.dumps(runs, default=str).replace("URL", server.url)
        printed = subprocess.check_output([sys.executable, "-c", RERUN, folder, described], cwd=tmp_path, text=True)
    assert json.loads(printed) == {flow: [True, 0, 0] for flow in runs}
