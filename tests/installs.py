"""Checks the plain install as a user gets it: python -m tests.installs PYTHON [PYTHON ...]

For each interpreter, it installs the last commit from a wheel and from a Git URL into new environments outside the
checkout, and runs `clean`, `interleaved`, a plugin and `jori view` there. It downloads the newest dependencies that
pyproject.toml allows, so it is no test: those stay offline.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
UV = Path(sys.executable).with_name("uv")
# With any of these, a run could use the checkout's code, or servers that are not its own.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RAY_ADDRESS", "PREFECT_API_URL")
}


def output_of(*command: object, folder: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    assert not re.search("warning|traceback", done.stderr, re.IGNORECASE), f"{command}\n{done.stderr}"
    return done.stdout


def build_wheel(folder: Path) -> Path:
    """Builds it from a source archive of a clone, so that no uncommitted or unpackaged file can help."""
    output_of("git", "clone", "--quiet", CHECKOUT, "clone", folder=folder)
    output_of(UV, "build", "--quiet", "--out-dir", "dist", "clone", folder=folder)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def install(python: str, requirement: object, folder: Path) -> Path:
    """Returns the command `jori`, and leaves a copy of the installed examples in the folder."""
    output_of(UV, "venv", "--quiet", "--no-python-downloads", "--python", python, "venv", folder=folder)
    output_of(UV, "pip", "install", "--quiet", "--python", "venv", requirement, folder=folder)
    (site,) = folder.glob("venv/lib/*/site-packages")
    assert not (site / "torch").exists()
    shutil.copytree(site / "jori/examples", folder / "examples")
    return folder / "venv/bin/jori"


def check_runs(jori: Path, folder: Path) -> None:
    plugin = "--set=plugins=examples/plugins/url_filter.py"  # a run with a plugin also starts Ray
    for rows, flow, source, output, *flags in [
        (25, "clean", "examples/parcels/train.jsonl", "cleaned"),
        (8, "interleaved", "examples/interleaved", "posts"),
        (7, "interleaved", "examples/interleaved", "filtered", plugin),
    ]:
        printed = output_of(jori, "run", flow, "--source", source, "--output", output, "--json", *flags, folder=folder)
        assert json.loads(printed)["tables"]["kept"]["rows"] == rows, printed


def check_viewer(jori: Path, folder: Path) -> None:
    command = [jori, "view", "filtered", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            address = re.search(r"(http://127\.0\.0\.1:\d+)/\S+", viewer.stdout.readline())
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor)
            assert b"7 rows kept" in browser.open(address[0]).read()
            for page, expected in [
                ("records?verdict=rejected", b"blocked_url"),
                ("thresholds", b"signals.blocked_url.max"),
                ("static/view.css", b"{"),
            ]:
                assert expected in browser.open(f"{address[1]}/{page}").read(), page
            image = re.search(rb'src="(/images/[^"]+)"', browser.open(f"{address[1]}/record?id=kimchi-stew").read())
            assert browser.open(address[1] + image[1].decode()).headers.get_content_maintype() == "image"
        finally:
            viewer.send_signal(signal.SIGTERM)


def main(pythons: list[str]) -> None:
    commit = output_of("git", "rev-parse", "HEAD", folder=CHECKOUT).strip()
    with tempfile.TemporaryDirectory() as work:
        sources = {"a wheel": build_wheel(Path(work)), "a Git URL": f"jori @ git+{CHECKOUT.as_uri()}@{commit}"}
        for python in pythons:
            for name, requirement in sources.items():
                jori = install(python, requirement, folder := Path(tempfile.mkdtemp(dir=work)))
                check_runs(jori, folder)
                check_viewer(jori, folder)
                version = output_of(jori.with_name("python"), "--version", folder=folder).strip()
                print(f"{version}, from {name}: clean, interleaved, a plugin and the viewer work.", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [sys.executable])
