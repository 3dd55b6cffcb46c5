"""Checks that the trainer is right on this machine's device, with compiled layers and bfloat16."""

import json
import math
import platform
import tempfile
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.gpu.results import Findings
from benchmarks.gpu.workload import FULL, TINY, Samples, Shape
from jori.schemas.train import TrainSettings
from jori.tasks.training.job import StepRow
from jori.tasks.training.learner import Learner, local
from jori.tasks.training.loop import run_rank
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.preparation import begin, prepare_training
from jori.tasks.training.step import measure
from tests.tiny_models import tiny_model

_MAX_LOSS_ERROR, _MAX_ERROR, _MAX_ERROR_OF_ONE_WEIGHT = 0.01, 0.05, 0.15
_MAX_RESUME_GAP = 0.02  # a GPU's kernels add in no fixed order, so two runs differ in their last bits


def _verdict(passed: bool, **figures: Any) -> dict[str, Any]:
    return {"status": "passed" if passed else "failed", **figures}


def machine(tiny: bool) -> Findings:
    found = {"python": platform.python_version(), "torch": torch.__version__, "transformers": transformers.__version__}
    card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    found |= {"gpu": card and card.name, "gpu_gib": card and card.total_memory / 2**30}
    yield "machine", {"status": "measured", **found}


def _gradients(shape: Shape, samples: Samples, **settings: Any) -> tuple[float, dict[str, torch.Tensor]]:
    chosen = TrainSettings(**settings)
    mesh = join_mesh(chosen.parallel, 1)
    learner = Learner(shape.model(mesh.device), chosen, mesh)
    totals = measure(learner, [shape.loaded(learner, samples)])
    by_name = {name: local(weight.grad).float() for name, weight in learner.named_parameters()}
    return totals.loss_sum / totals.weight, by_name


def gradients(tiny: bool) -> Findings:
    """At Qwen3-VL-4B's widths. On a GPU, the long sample takes cuDNN's kernel, and the pack the variable-length one."""
    shape = TINY if tiny else FULL._replace(layers=4, vision_layers=4)
    cases = {
        "one sample": ([(300, 2)] if tiny else [(8200, 2)], "bfloat16", "lean"),
        "packed": ([(90, 1), (41, 0), (170, 2)] if tiny else [(1500, 1), (41, 0), (3001, 2)], "mixed", "none"),
    }
    for name, (samples, precision, recompute) in cases.items():
        exact_loss, exact = _gradients(shape, samples, precision="float32", compile=False, recompute="none")
        loss, half = _gradients(shape, samples, precision=precision, compile=True, recompute=recompute)
        gaps = torch.stack([(half[weight] - exact[weight]).norm() for weight in exact])
        norms = torch.stack([gradient.norm() for gradient in exact.values()])
        loss_error, error = abs(loss / exact_loss - 1), float(gaps.norm() / norms.norm())
        worst, worst_weight = float((gaps / norms).max()), list(exact)[(gaps / norms).argmax()]
        passed = loss_error <= _MAX_LOSS_ERROR and error <= _MAX_ERROR and worst <= _MAX_ERROR_OF_ONE_WEIGHT
        figures = {"loss_error": loss_error, "error": error, "worst_error": worst, "worst_weight": worst_weight}
        yield f"gradients, {name}", _verdict(passed, **figures)


class _Workspace(tempfile.TemporaryDirectory):
    """A tiny Qwen3-VL, and rows with images that every method can read."""

    def __enter__(self) -> Any:
        folder, rng, rows = Path(self.name), np.random.default_rng(0), []
        self._model, self._source = tiny_model(folder / "model", "qwen3_vl"), folder / "rows.jsonl"
        for number in range(40):
            Image.fromarray(rng.integers(0, 256, (64, 64 + number, 3), np.uint8)).save(folder / f"{number}.png")
            row = {
                "prompt": f"What is {number}?",
                "images": [f"{number}.png"],
                "completion": ("red", "page")[number % 2],
            }
            rows.append(row | {"chosen": "red", "rejected": "page", "answer": "red"})
        self._source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return self

    def train(self, output: str, stop_after: int | None = None, rate: float = 0.005, **changes: Any) -> list[StepRow]:
        """The rows that this run reports. It goes on from the checkpoint in `output`, if there is one."""
        values = {"model": self._model, "max_length": 256, "packs_a_step": 2, "compile": True, "precision": "mixed"}
        values |= {"optimiser": {"learning_rate": rate}, "held_out": {"share": 0.2, "packs": 2}}
        settings = TrainSettings(**values | changes)
        join_mesh(settings.parallel, settings.packs_a_step)
        begin(run := prepare_training(str(self._source), f"{self.name}/{output}", settings))
        stop = _StopAfter(stop_after)
        with suppress(KeyboardInterrupt):
            run_rank(run.job, stop.rows.append, stop)
        return stop.rows


class _StopAfter:
    """Asks for a stop as a signal would."""

    def __init__(self, step: int | None) -> None:
        self._step, self.rows = step, list[StepRow]()

    def deferred(self) -> AbstractContextManager[None]:
        return nullcontext()

    def requested(self) -> bool:
        return self.rows[-1].step == self._step


def sft(tiny: bool) -> Findings:
    with _Workspace() as workspace:
        first, *_, last = workspace.train("sft", steps=20)
    before, after = first.held_out_loss, last.held_out_loss
    yield "sft", _verdict(after < 0.7 * before, held_out_loss_before=before, held_out_loss_after=after)


def dpo(tiny: bool) -> Findings:
    """Before the first update the model is its own reference, so the loss is ln 2."""
    with _Workspace() as workspace:
        _, first, *_, last = workspace.train("dpo", method="dpo", steps=12, max_length=512)
    passed = abs(first.loss - math.log(2)) < 0.02 and last.held_out_margin > 0.1 and last.held_out_accuracy == 1
    yield "dpo", _verdict(passed, first_loss=first.loss, held_out_margin=last.held_out_margin)


def grpo(tiny: bool) -> Findings:
    """SFT teaches two replies, and GRPO must come to prefer the one that is rewarded."""
    stages = [{"method": "sft", "steps": 50}, {"method": "grpo", "steps": 12, "learning_rate": 0.002}]
    with _Workspace() as workspace:
        rows = workspace.train("grpo", stages=stages, grpo={"problems": 4, "samples": 16, "max_tokens": 5})
    rewards = [row.reward for row in rows if row.reward is not None]
    before, after = fmean(rewards[:2]), fmean(rewards[-4:])
    yield "grpo", _verdict(after > before + 0.15, reward_before=before, reward_after=after)


def resume(tiny: bool) -> Findings:
    """With bfloat16 weights, whose stochastic rounding must also go on as it would have."""
    settings = {"steps": 8, "precision": "bfloat16"}
    with _Workspace() as workspace:
        whole = workspace.train("whole", **settings)[1:]
        stopped = workspace.train("stopped", stop_after=3, **settings)[1:]
        resumed = stopped + workspace.train("stopped", **settings)
    same_data = [(row.step, row.tokens) for row in whole] == [(row.step, row.tokens) for row in resumed]
    gap = max(abs(second.loss / first.loss - 1) for first, second in zip(whole, resumed, strict=False))
    yield "resume", _verdict(len(stopped) == 3 and same_data and gap <= _MAX_RESUME_GAP, largest_loss_gap=gap)
