"""The training loop that every process runs, whoever launched it."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from jori.infra.errors import RunError, UserError
from jori.infra.signals import StopRequests, print_if_possible
from jori.tasks.training import checkpoints
from jori.tasks.training.checkpoints import last_progress
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.fitting import chance_limit
from jori.tasks.training.data.lanes import ADVICE, Packer, first_causes
from jori.tasks.training.history import keys_in, store_keys
from jori.tasks.training.job import Job, Progress, StepRow
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.methods.base import Method, Sft
from jori.tasks.training.methods.dpo import Dpo
from jori.tasks.training.methods.grpo import Grpo
from jori.tasks.training.models import load_weights, save_model
from jori.tasks.training.optimiser import learning_rate, make_optimiser
from jori.tasks.training.packs import COUNTED_SKIPS, SHORTENED, SKIPS, Pack
from jori.tasks.training.plain import make_learner
from jori.tasks.training.step import IMAGE_THREADS, StepTotals, clip_gradients, load, update

_MAX_UNREADABLE, _MIN_ROWS_TO_JUDGE = 0.01, 300
_GROSS_FACTOR = 5
_METHODS: dict[str, type[Method]] = {"sft": Sft, "dpo": Dpo, "grpo": Grpo}


class _Batch(NamedTuple):
    prepared: Any
    rows_read: int
    rows_with_images: int
    rows_read_ahead: int  # that the lanes hold after it
    lanes: dict[int, Any]  # where each stands after it
    skipped: Counter[str]
    causes: list[str]
    packs: Sequence[Pack]


def train(job: Job, report: Callable[[StepRow], None], stop: StopRequests) -> Progress:
    """Goes on from the job's last checkpoint, if it has one. Rank 0 reports each step.

    When a stop is requested of any rank, all finish the step, write a checkpoint and raise KeyboardInterrupt.
    """
    settings = job.settings
    mesh = join_mesh(settings.parallel, settings.packs_a_step)
    encoder = Encoder(job.model, settings)
    learner = make_learner(load_weights(job.model), encoder, settings, mesh).train()
    optimiser = make_optimiser(learner)
    progress, lanes = checkpoints.load(job, learner, optimiser) or (Progress(), {})
    ends = list(itertools.accumulate(stage.steps for stage in job.plan.stages))

    def note(row: StepRow) -> None:
        progress.steps.append(row)
        if mesh.rank == 0:
            report(row)

    unsaved_keys: list[np.ndarray] = []

    def save(lanes: dict[int, Any]) -> None:
        gathered = mesh.gathered(np.unique(np.concatenate(unsaved_keys)))
        if mesh.rank == 0:
            store_keys(job, progress.step, gathered)
        unsaved_keys.clear()
        checkpoints.save(job, learner, optimiser, progress, lanes)

    with ThreadPoolExecutor(IMAGE_THREADS) as threads:
        loading = partial(load, learner, encoder.pixels, threads)
        for number, (stage, end) in enumerate(zip(job.plan.stages, ends, strict=True)):
            start = end - stage.steps
            if progress.step >= end:
                continue
            method = _METHODS[stage.method](job, number, learner, encoder, loading)
            if progress.step == start:
                lanes = {}
                if number and stage.method != job.plan.stages[number - 1].method:
                    optimiser.state.clear()  # its moments are those of another loss
                note(StepRow(step=start, stage=number, **method.held_out()))
            batches = _ahead(partial(_next_batch, method, method.readers(lanes)))
            with closing(method), closing(batches), stop.deferred():
                while progress.step < end:
                    began, batch = time.perf_counter(), next(batches)
                    rate = learning_rate(
                        settings.optimiser, stage.learning_rate, progress.step + 1 - start, stage.steps
                    )
                    row = _step(method, optimiser, batch, rate, progress)
                    unsaved_keys.append(keys_in(batch.packs, encoder.perceptual_hashes))
                    row.seconds = time.perf_counter() - began
                    if progress.step == end or progress.step % settings.held_out.every == 0:
                        row = row.model_copy(update=method.held_out())
                    note(row)
                    is_due = progress.step % settings.checkpoints.every == 0 or progress.step == end
                    if is_due:
                        save(batch.lanes)
                    # Asked only now, so that a signal during a checkpoint does not cost another step and checkpoint.
                    if mesh.total(stop.requested())[0]:
                        if not is_due:
                            save(batch.lanes)
                        raise KeyboardInterrupt
    save_model(job, learner, encoder)
    return progress


def _next_batch(method: Method, readers: dict[int, Packer]) -> _Batch:
    packs, skipped = zip(*(method.draw(lane, reader) for lane, reader in readers.items()), strict=True)
    states = {lane: reader.state() for lane, reader in readers.items()}
    causes = first_causes([cause for reader in readers.values() for cause in reader.causes])
    read = with_images = 0
    for reader in readers.values():
        read, with_images = read + reader.rows_read, with_images + reader.rows_with_images
        reader.rows_read = reader.rows_with_images = 0
    ahead = sum(reader.rows_read_ahead() for reader in readers.values())
    return _Batch(method.prepare(packs), read, with_images, ahead, states, sum(skipped, Counter()), causes, packs)


def _ahead(make: Callable[[], _Batch]) -> Generator[_Batch, None, None]:
    """The next batch is read, and its images loaded, during each step."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(make)
        while True:
            batch, coming = coming.result(), thread.submit(make)
            yield batch


def _step(method: Method, optimiser: torch.optim.Optimizer, batch: _Batch, rate: float, progress: Progress) -> StepRow:
    learner, step = method.learner, progress.step + 1
    # So that a resumed run rounds as an unbroken one does.
    torch.manual_seed(hash((learner.settings.seed, step, learner.mesh.rank)))
    measured, figures = method.learn(batch.prepared, step)
    _count_rows(method, batch, measured, progress)
    loss, norm = measured.loss_sum / (measured.weight or 1), clip_gradients(learner)
    if not math.isfinite(loss + norm):
        raise RunError(
            f"At step {step} the loss is {loss:g} and the gradient's norm {norm:g}. No weight was changed by it, "
            "and the last checkpoint is intact. A lower learning rate may help."
        )
    update(optimiser, rate)
    progress.step = step
    return StepRow(
        step=step, stage=method.stage, loss=loss, grad_norm=norm, tokens=measured.tokens, learning_rate=rate, **figures
    )


def _count_rows(method: Method, batch: _Batch, measured: StepTotals, progress: Progress) -> None:
    """Stops the run once it has lost too many."""
    counted = (batch.skipped[name] for name in (SHORTENED, *SKIPS))
    totals = method.mesh.total_of_groups(batch.rows_read, batch.rows_with_images, batch.rows_read_ahead, *counted)
    read, with_images, ahead, shortened, *counts = map(int, totals)
    skipped = Counter(dict(zip(SKIPS, counts, strict=True)))
    progress.samples += read
    progress.read_ahead[method.stage] = ahead
    progress.shortened += shortened
    progress.samples_with_images += with_images
    progress.skipped += skipped + Counter(unreadable_image=measured.unreadable)
    if skipped["unfit"]:
        progress.causes = first_causes([*progress.causes, *itertools.chain(*method.mesh.gathered(batch.causes))])
    lost = progress.skipped["unreadable_image"]
    if _has_lost_too_many(method.job, progress, lost, progress.samples_with_images, _MAX_UNREADABLE):
        raise RunError(
            f"{lost:,} of the {progress.samples_with_images:,} rows with images so far have one that is missing or "
            f"cannot be read, which is over {_MAX_UNREADABLE:.0%}. Restore the images, or curate the data again."
        )
    lost = sum(progress.skipped[reason] for reason in COUNTED_SKIPS)
    if _has_lost_too_many(method.job, progress, lost, progress.samples, method.job.settings.max_skipped):
        reason = max(COUNTED_SKIPS, key=progress.skipped.__getitem__)
        advice = ADVICE[reason].format(" ".join(progress.causes) if reason == "unfit" else "")
        raise UserError(
            f"The data lost {lost:,} of its first {progress.samples:,} rows: {' '.join(advice.split())} "
            "To go on without such rows, raise max_skipped."
        )


def _has_lost_too_many(job: Job, progress: Progress, lost: int, rows: int, share: float) -> bool:
    """Bad rows are often in a few files, which may come first. So a loss is held against all that the run will read,
    up to one epoch, unless it is several times the limit."""
    whole_run = progress.samples * job.steps / (progress.step + 1)
    epoch = sum(dataset.rows or math.inf for dataset in job.plan.datasets)
    expected = rows * max(min(whole_run, epoch) / max(progress.samples, 1), 1)
    gross_limit = chance_limit(min(_GROSS_FACTOR * share, 1), max(rows, _MIN_ROWS_TO_JUDGE))
    return lost > min(chance_limit(share, max(expected, _MIN_ROWS_TO_JUDGE)), gross_limit)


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
