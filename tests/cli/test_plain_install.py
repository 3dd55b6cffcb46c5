"""What works, and what is refused, without the extra `all`."""

import contextlib
import importlib
import io
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXTRA = "llguidance pandas peft safetensors scipy tensorboard tokenizers torch transformers".split()
TRAINING = ("train", "ablation", "pipeline")
PARTS = ("recipe", "check", "start", "find", "warm_up", "make_version", "prompt_folder")
ADVICE = "pip install 'jori[all]'"


def test_without_the_extra(tmp_path):
    """In a process of its own, since this one may have imported torch."""
    command = [sys.executable, "-m", "tests.cli.test_plain_install", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, env=_environment())
    assert done.returncode == 0, done.stderr


def _environment():
    return {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "PREFECT_API_URL")}


class _PlainInstall:
    """Hides the extra's modules from one of Python's finders."""

    def __init__(self, finder):
        self._finder = finder

    def __getattr__(self, name):
        return getattr(self._finder, name)

    def find_spec(self, name, *arguments):
        return None if name in EXTRA else self._finder.find_spec(name, *arguments)


def _jori(*arguments):
    from jori.cli import exit_status

    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
        return exit_status(list(map(str, arguments))), said.getvalue()


def _commands_say_what_to_install(folder):
    examples, embedded = ROOT / "examples", "--set=models.default.url=embedded"
    questions = folder / "questions.jsonl"
    questions.write_text('{"id": "1", "question": "Which?", "options": ["a", "b"], "answer": "A"}\n')
    checked = [embedded, "--set=models.verifier.url=embedded"]
    for needing, *command in [
        ("Training", "demo"),
        ("Training", "run", "train", "--source", questions),
        ("Training", "run", "ablation"),
        ("Training", "run", "pipeline", "--set", f"curate.interleaved.source={examples}/interleaved"),
        ("Scoring", "run", "clean", "--source", examples / "captions.jsonl", "--set=scores.image_text_match=true"),
        ("A checkpoint", "run", "evaluate", "--source", questions, f"--set=models.default.name={folder}"),
        ("url=embedded", "run", "pdf", "--source", examples / "pdf", *checked),
        ("url=embedded", "run", "benchmark", "--source", examples / "benchmark", *checked),
        ("url=embedded", "run", "gui", "--source", examples / "gui", embedded, "--set=models.second.url=embedded"),
        ("url=embedded", "run", "multi-image", "--source", examples / "multi-image.jsonl", checked[1]),
        ("The embedder", "run", "reasoning", "--source", examples / "reasoning.jsonl", embedded),
    ]:
        status, said = _jori(*command, "--output", folder / "out")
        assert status == 2 and said.startswith(f"jori: {needing}") and said.endswith(f"{ADVICE}\n"), (command, said)
        assert not (folder / "out").exists()


def _only_the_detector_is_missed(folder):
    """Whether it is needed shows only once the rows are read."""
    import pytest

    from jori.infra.errors import UserError
    from tests.model_server import ModelServer
    from tests.reasoning_runs import MODELS, run_reasoning, script, write_photos

    no_embedder = "dedup.max_similarity=null", "measures.images=0"
    with ModelServer(script(), models=MODELS) as server:
        assert run_reasoning(write_photos(folder / "boxed"), folder / "made", server, *no_embedder).kept
        with pytest.raises(UserError, match=r"detr.* needs jori's extra"):
            run_reasoning(write_photos(folder / "bare", objects=None), folder / "refused", server, *no_embedder)


def _the_rest_works(folder):
    import jori.flows
    from jori.flows.catalog import FLOWS, load
    from tests.plugin_runs import run_here

    assert len(run_here("clean", ROOT / "examples/captions.jsonl", folder / "cleaned").table()) == 9
    for flow in FLOWS:
        assert _jori("settings", flow) == (0, "")
        for field in PARTS if flow not in TRAINING else ():
            load(flow, field)
    # All that `jori serve` and its runs import.
    for package in (jori.flows, jori.cli):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name.rpartition(".")[2] not in TRAINING:
                importlib.import_module(module.name)


if __name__ == "__main__":
    sys.meta_path[:] = map(_PlainInstall, sys.meta_path)
    _commands_say_what_to_install(Path(sys.argv[1]))
    _only_the_detector_is_missed(Path(sys.argv[1]))
    _the_rest_works(Path(sys.argv[1]))
