"""The work of one training process, and what users see of it."""

from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec

import torch
import torch.distributed as dist

from jori.infra.errors import RunError
from jori.infra.signals import StopRequests, print_if_possible
from jori.tasks.training.checkpoints import last_progress
from jori.tasks.training.job import Job, StepRow
from jori.tasks.training.loop import train


def run_rank(job: Job, report: Callable[[StepRow], None], stop: StopRequests) -> None:
    """The launcher has made the process group."""
    try:
        if dist.get_rank() == 0 and find_spec("tensorboard"):
            _train_with_board(job, report, stop)
        else:
            train(job, report, stop)
    except torch.OutOfMemoryError:
        raise RunError(
            "A GPU ran out of memory. Raise parallel.sequence, lower max_length or images.max_pixels, or set "
            "recompute=full, precision=bfloat16 or lora.rank."
        ) from None


def _train_with_board(job: Job, report: Callable[[StepRow], None], stop: StopRequests) -> None:
    from jori.tasks.training.board import Board

    progress = last_progress(job)
    with closing(Board(f"{job.output}/{job.board}", progress.steps if progress else [])) as board:

        def note(row: StepRow) -> None:
            board.add(row)
            report(row)

        train(job, note, stop)


def print_step(job: Job, row: StepRow) -> None:
    parts = []
    if row.tokens is not None and row.seconds:
        parts = [f"loss {row.loss:.4f}", f"gradient norm {row.grad_norm:.3g}", f"rate {row.learning_rate:.2e}"]
        parts += [f"{name} {value:.4f}" for name in ("margin", "reward") if (value := getattr(row, name)) is not None]
        parts.append(f"{row.tokens / row.seconds:,.0f} tokens/s")
    elif len(job.plan.stages) > 1:
        parts = [f"stage {row.stage + 1} begins"]
    parts += [f"{name.replace('held_out_', 'held-out ')} {value:.4f}" for name, value in row.held_out.items()]
    if parts:
        print_if_possible(f"Step {row.step:,} of {job.steps:,}: {', '.join(parts)}")
