"""Times whole optimiser steps of one pack each: forward, backward, clipping and AdamW."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.results import Findings
from benchmarks.gpu.workload import FULL, PACKS, TINY, TINY_PACKS, Samples, Shape, model_flops, train_step
from jori.schemas.train import TrainSettings
from jori.tasks.training.learner import Learner
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.optimiser import make_optimiser

Step = Callable[[], tuple[float, float]]  # gives the loss and the gradient's norm


def time_steps(step: Step, model: Any, shape: Shape, samples: Samples) -> dict[str, Any]:
    """The median of three steps, or of two at 64K, after one that compiles."""
    on_gpu, tokens, seconds, outcomes = torch.cuda.is_available(), sum(length for length, _ in samples), [], []
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    try:
        for _ in range(4 if tokens <= 32_768 else 3):
            began = time.perf_counter()
            outcomes.append(step())
            if on_gpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
    except torch.OutOfMemoryError:
        return {"status": "out of memory", "tokens": tokens}
    median = statistics.median(seconds[1:])
    return {
        "status": "measured",
        "tokens": tokens,
        "seconds": median,
        "first_step_seconds": seconds[0],
        "tokens_per_second": tokens / median,
        "model_tflops": model_flops(model, shape, samples) / median / 1e12,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else "not measured",
        "loss": outcomes[0][0],
        "grad_norm": outcomes[0][1],
    }


def jori(tiny: bool) -> Findings:
    """`precision=auto` would choose bfloat16 too, for this model on one card."""
    shape, packs = (TINY, TINY_PACKS) if tiny else (FULL, PACKS)
    settings = TrainSettings(precision="bfloat16", compile=True, average="token")
    mesh = join_mesh(settings.parallel, 1)
    learner = Learner(shape.model(mesh.device), settings, mesh)
    optimiser = make_optimiser(learner)
    for name, samples in packs.items():
        optimiser.zero_grad()  # after a step that ran out of memory
        step = partial(train_step, learner, optimiser, [shape.loaded(learner, samples)])
        figures = time_steps(step, learner.model, shape, samples)
        figures["estimated_gib"] = (learner.held_bytes() + learner.pack_bytes) / 2**30
        figures["recomputing"] = Counter(
            layer.recompute for layer in (*learner.family.blocks, *learner.family.text.layers)
        )
        yield f"jori, {name}", figures
