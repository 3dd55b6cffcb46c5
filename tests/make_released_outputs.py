"""Run by the released commit's own code and test helpers: makes an OUTPUT of each flow under the folder given."""

import json
import sys
from pathlib import Path

import pytest

from jori.flows.catalog import load
from jori.tasks.training import loop
from tests import gui_runs, multi_image_runs, pdf_runs, reasoning_runs
from tests.helpers import EXAMPLE, article, curate, document, write_jsonl
from tests.model_server import ModelServer
from tests.subflows import run_here
from tests.tiny_models import tiny_model
from tests.train_runs import train_here

MODELS = ("small", "large", *gui_runs.MODELS, *reasoning_runs.MODELS)


def curate_all(folder):
    """Returns each flow's source and settings, with URL in place of its server's address."""
    runs = {"interleaved": (EXAMPLE, [])}
    curate(EXAMPLE, folder / "interleaved")

    def run(flow, source, script, settings, runner=None):
        with ModelServer(script, models=MODELS) as server:
            pdf_runs.run_flow(flow, source, folder / flow, *settings(server), runner=runner)
            runs[flow] = source, [setting.replace(server.url, "URL") for setting in settings(server)]

    pdfs = pdf_runs.write_pdfs(folder / "pdfs", a=5, b=2, c=1)
    for flow in ("pdf", "benchmark"):
        run(flow, pdfs, pdf_runs.script(), lambda server: [*pdf_runs.servers(server), "render.longest_side=400"])
    misses = [{"first": (0.9, 0.9), "second": None}, {"first": (0.1, 0.9)}, {}, {}, {}, {}]
    samples = [gui_runs.sample(f"s{n}", image=f"{n // 2}.png", **misses[n % 6]) for n in range(48)]
    screens = gui_runs.write_samples(folder / "screens", samples, size=(96, 64))
    run(
        "gui",
        screens,
        lambda call: gui_runs.said(call, gui_runs.told(call.text, call.model != "GTA1-7B")),
        lambda server: gui_runs.verifiers(server, names=("GTA1-7B", "Qwen3-VL-8B")),
    )
    questions = multi_image_runs.write_source(folder / "questions", multi_image_runs.mixed_rows(20))
    run(
        "multi-image",
        questions,
        multi_image_runs.script(),
        lambda server: [*multi_image_runs.verifier(server), "share=0.5"],
    )
    photos = reasoning_runs.write_photos(folder / "photos", 2)
    run("reasoning", photos, reasoning_runs.script(), reasoning_runs.servers, reasoning_runs.WithScriptedLocalModels())
    return runs


def train(folder):
    """One run that finishes, and the same one stopped after its second step."""
    model = tiny_model(folder / "model", "idefics3")
    settings = ["steps=4", "checkpoints.every=2", "max_length=512", "packs_a_step=4", "held_out.packs=99"]
    settings.append("held_out.share=0.4")
    assert train_here(folder / "gui", folder / "trained", model, *settings) == 0
    step = loop._step

    def stopping(method, optimiser, batch, rate, progress):
        if progress.step == 2:
            raise KeyboardInterrupt
        return step(method, optimiser, batch, rate, progress)

    loop._step = stopping
    assert train_here(folder / "gui", folder / "stopped", model, *settings) == 130
    return folder / "gui", settings


def subflow_settings(folder, more_variants):
    """Those of a pipeline and of an ablation, with the default max_length."""
    train = {"model": str(folder / "model"), "steps": 1, "packs_a_step": 1, "held_out": {"share": 0.3, "packs": 1}}
    web = {
        "flow": "interleaved",
        "source": str(folder / "posts.jsonl"),
        "settings": {"images": {"min_images": 0}},
    }
    scoring = {"benchmarks": [{"source": str(folder / "pipeline/web")}]}
    return {
        "pipeline": {"curate": {"web": web}, "train": train},
        "ablation": {
            "train": train | {"mixture": [{"source": str(folder / "pipeline/web")}]},
            "variants": {"token": {"average": "token"}} | more_variants,
            "evaluate": scoring,
        },
    }


def run_subflows(folder, **more_variants):
    """Returns the names of the runs that trained."""
    trained = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        for flow, given in subflow_settings(folder, more_variants).items():
            run_here(monkeypatch, trained, flow, None, folder / flow, load(flow, "settings").model_validate(given))
    return trained


if __name__ == "__main__":
    made_in, step = Path(sys.argv[1]), loop._step
    described = curate_all(made_in) | {"train": train(made_in)}
    loop._step = step
    write_jsonl(made_in / "posts.jsonl", [document(number, article(number, 2)) for number in range(24)])
    assert len(run_subflows(made_in)) == 3
    (made_in / "runs.json").write_text(json.dumps(described, default=str))
