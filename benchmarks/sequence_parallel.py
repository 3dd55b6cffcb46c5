"""A step of parallel.sequence=2 beside one process's, on the same cores: python -m benchmarks.sequence_parallel [STEPS]

SmolVLM-256M learns the default `interleaved` output of the sample data, in one pack of 256 tokens per step. So short a
step is the hardest case, since the exchange of gradients takes as long as in any other.
"""

import json
import os
import shutil
import statistics
import sys

import torch
import torch.distributed as dist

from benchmarks.measuring import SHARED, work_folder
from jori.infra.signals import LocalStopRequests
from jori.schemas.models import EMBEDDED_MODEL
from jori.schemas.train import TrainSettings
from jori.tasks.training.job import Job
from jori.tasks.training.loop import train
from jori.tasks.training.preparation import prepare_training
from tests.helpers import curate

WORK = work_folder() / "sequence-parallel"


def run_rank(rank: int, job: Job, threads: int) -> None:
    ranks = job.settings.parallel.sequence
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(max(threads // ranks, 1))
    dist.init_process_group("gloo", f"file://{job.output}/store", rank=rank, world_size=ranks)
    rows = train(job, lambda _: None, LocalStopRequests(announce=False)).steps
    if rank == 0:
        (WORK / "steps.json").write_text(json.dumps([(row.seconds, row.loss) for row in rows if row.seconds]))
    dist.destroy_process_group()


def mean_step_seconds(ranks: int, steps: int) -> float:
    """Without the first step, which makes the optimiser's state."""
    shutil.rmtree(output := WORK / "output", ignore_errors=True)
    settings = TrainSettings(
        model=EMBEDDED_MODEL,
        steps=steps,
        max_length=256,
        packs_a_step=1,
        parallel={"sequence": ranks},
        images={"max_pixels": 512 * 512},
        held_out={"share": 0},
    )
    job = prepare_training(str(WORK / "data"), str(output), settings).job
    output.mkdir()
    torch.multiprocessing.spawn(run_rank, (job, torch.get_num_threads()), ranks)
    shutil.rmtree(output)
    seconds, losses = zip(*json.loads((WORK / "steps.json").read_text()), strict=True)
    print(f"sequence {ranks}: seconds", *(f"{value:.2f}" for value in seconds))
    print(f"sequence {ranks}: losses", *(f"{value:.3f}" for value in losses), flush=True)
    return statistics.mean(seconds[1:])


if __name__ == "__main__":
    if not (WORK / "data/manifest.json").exists():
        curate(SHARED / "data/interleaved", WORK / "data")
    alone, split = (mean_step_seconds(ranks, int(sys.argv[1]) if sys.argv[1:] else 12) for ranks in (1, 2))
    print(f"A step takes {alone:.2f} s in one process and {split:.2f} s in two: {split / alone:.2f}x")
