"""Traces training steps of Qwen3-VL-4B's shape on fake H100s: python -m benchmarks.gpu.trace [CASE ...]

It needs no GPU. Each step takes the trainer's CUDA branch with fake tensors in a fake process group, which checks
devices and dtypes. The collectives of a sequence group's first and last rank must fit each other, and the peak memory
must be within 15% of the estimate by which the trainer chooses what to recompute. Layers run eagerly, not compiled.
A case is named by its data groups, its sequence ranks and its pack.
"""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.workload import FULL, PACKS, Samples, Shape, train_step
from jori.schemas.train import TrainSettings
from jori.tasks.training.learner import Learner
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.optimiser import make_optimiser
from tests.fake_gpu import H100_BYTES, Collective, collectives_fit, fake_gpu

TOLERANCE = 0.15


class Case(NamedTuple):
    cards: int
    sequence: int
    samples: Samples
    settings: Mapping[str, Any] = {}


class Trace(NamedTuple):
    precision: str
    peak_bytes: int
    estimated_bytes: int
    recomputing: Counter[str]  # layers, by what they recompute
    kernels: Counter[str]
    collectives: list[Collective]
    reads: int

    @property
    def error(self) -> float:
        return self.peak_bytes / self.estimated_bytes - 1


_DOCUMENT, _PACKED = PACKS["32K"], PACKS["32K packed"]
CASES = {
    "8x1-32K": Case(8, 1, _DOCUMENT),
    "2x4-32K": Case(8, 4, _DOCUMENT),
    "1x8-32K": Case(8, 8, _DOCUMENT),
    "8x1-32K-packed": Case(8, 1, _PACKED),
    "8x1-32K-text": Case(8, 1, [(32_768, 0)]),
    "8x1-32K-full": Case(8, 1, _DOCUMENT, {"recompute": "full"}),
    "8x1-32K-lora": Case(8, 1, _DOCUMENT, {"lora": {"rank": 64}}),
    "1x1-32K": Case(1, 1, _DOCUMENT),
    "1x1-64K": Case(1, 1, PACKS["64K"]),
}


def trace(shape: Shape, case: Case, rank: int = 0, total_bytes: int = H100_BYTES) -> Trace:
    """One step of two packs per rank, after a first step has made the optimiser's moments."""
    settings = TrainSettings(compile=False, parallel={"sequence": case.sequence}, **case.settings)
    model = shape.model("meta").to_empty(device="cpu")  # its pages are never touched, so they take no memory
    model.tie_weights()
    with fake_gpu(rank, case.cards, total_bytes) as gpu:
        learner = Learner(model, settings, join_mesh(settings.parallel, case.cards))
        optimiser, pack = make_optimiser(learner), shape.loaded(learner, case.samples)
        for weight in learner.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        optimiser.step()
        optimiser.zero_grad()
        gpu.reset()
        # The second pack runs while the first one's gradients are held.
        train_step(learner, optimiser, [pack, pack])
        layers = (*learner.family.text.layers, *learner.family.blocks)
        estimate, recomputing = learner.held_bytes() + learner.pack_bytes, Counter(layer.recompute for layer in layers)
        return Trace(learner.precision, gpu.peak, estimate, recomputing, gpu.kernels, gpu.collectives, gpu.reads)


def trace_group(shape: Shape, case: Case, total_bytes: int = H100_BYTES) -> tuple[Trace, bool]:
    """The fuller of a sequence group's first and last rank, and whether their collectives fit each other."""
    last = case.sequence - 1
    traces = [trace(shape, case, rank, total_bytes) for rank in sorted({0, last})]
    fullest = max(traces, key=lambda traced: traced.peak_bytes)
    return fullest, collectives_fit(traces[0].collectives, traces[-1].collectives, last)


def main() -> int:
    failed = False
    for name in sys.argv[1:] or CASES:
        fullest, agree = trace_group(FULL, CASES[name])
        failed |= not agree or abs(fullest.error) > TOLERANCE
        print(
            f"{name}, {fullest.precision}: peak {fullest.peak_bytes / 2**30:.1f} GiB, estimate "
            f"{fullest.estimated_bytes / 2**30:.1f} GiB ({fullest.error:+.1%}); recomputing "
            f"{dict(fullest.recomputing)}; {len(fullest.collectives)} collectives"
            f"{'' if agree else ', WHICH DIFFER BETWEEN RANKS'}; {fullest.reads} waits for the card",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
