"""jori beside transformers' Trainer on SmolVLM-256M: python -m benchmarks.against_trainer

Both train every weight on the very same samples, with fused AdamW, clipped gradients and about as many optimiser steps.
The Trainer gets its samples fully sorted by length, which is the best that its own grouping can do. Both compute in
bfloat16 on float32 weights where the processor has it, and jori then trains again in float32, to compare the held-out
losses. Only the steps are timed.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.measuring import SHARED, work_folder
from jori.infra.memory import keep_freed_memory
from jori.infra.models.cpu import has_bfloat16
from jori.infra.signals import LocalStopRequests
from jori.schemas.models import EMBEDDED_MODEL
from jori.schemas.train import TrainSettings
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.lanes import Packer, held_out_packs, reserved_rows
from jori.tasks.training.job import Job
from jori.tasks.training.loop import train
from jori.tasks.training.packs import Pack
from jori.tasks.training.preparation import prepare_training
from tests.helpers import write_jsonl

WORK, GPU = work_folder() / "against-trainer", torch.cuda.is_available()
TILE = 512  # pixels along the one tile that each photo becomes
TOKENS_PER_SAMPLE = 168  # about, which makes a pack as large as the Trainer's batch
# Shares of the tokens. `mixed` gives a little over a third of the samples a photo.
MIXTURES = {"mixed": {"exams": 0.8, "photos": 0.2}, "text": {"exams": 1.0}, "images": {"photos": 1.0}}


class Run(NamedTuple):
    steps: list[tuple[int, float]]  # the real tokens and the seconds of each
    peak_gb: float
    held_out_losses: list[float]  # before and after

    def speed(self, skipped_steps: int = 0) -> float:
        tokens, seconds = map(sum, zip(*self.steps[skipped_steps:], strict=True))
        return tokens / seconds


def chat(question: str, answer: str, **fields: object) -> dict:
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


def write_data() -> None:
    exams = map(json.loads, (SHARED / "data/multi_image/mmmu_pro_replies.jsonl").read_text().splitlines())
    write_jsonl(WORK / "exams.jsonl", [chat(f"{row['question']}\n{row['options']}", row["response"]) for row in exams])
    captions = json.loads(next((SHARED / "data/coco/annotations").glob("captions*")).read_text())["annotations"]
    for row in captions:  # a file per caption, since jori would encode a photo that is twice in a pack only once
        shutil.copyfile(SHARED / f"data/coco/val2017/{row['image_id']:012}.jpg", WORK / f"{row['id']}.jpg")
    rows = [chat("<image>Describe it.", row["caption"], image=f"{row['id']}.jpg") for row in captions]
    write_jsonl(WORK / "photos.jsonl", rows)


def make_job(options: argparse.Namespace, precision: str, steps: int) -> Job:
    mixture = [
        {"source": str(WORK / f"{name}.jsonl"), "share": share} for name, share in MIXTURES[options.data].items()
    ]
    settings = TrainSettings(
        model=EMBEDDED_MODEL,
        mixture=mixture,
        steps=steps,
        max_length=options.batch * TOKENS_PER_SAMPLE,
        max_skipped=1,  # a small batch makes the longest exams too long, for both sides
        packs_a_step=1,
        average="token",
        precision=precision,
        compile=options.compile or None,
        images={"max_pixels": TILE * TILE},
        held_out={"share": 0 if options.speed_only else 0.1, "packs": 2},
    )
    return prepare_training(None, str(WORK / "output"), settings).job


def packs_for(job: Job, samples: int) -> list[Pack]:
    """The job's first packs, until they have that many samples."""
    encoder, packs = Encoder(job.model, job.settings), list[Pack]()
    reserved = reserved_rows(job.plan, list(itertools.chain(*held_out_packs(job.plan, 0, encoder))))
    lane = Packer(job.plan, 0, 0, encoder, None, reserved)
    while sum(map(len, packs)) < samples or len(packs) < 2:
        packs.append(lane.next_pack()[0])
    return packs


def peak_gb() -> float:
    return (
        torch.cuda.max_memory_allocated() if GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ) / 1e9


def with_jori(job: Job) -> Run:
    rows = train(job, lambda _: None, LocalStopRequests(announce=False)).steps
    shutil.rmtree(job.output)
    steps = [(row.tokens, row.seconds) for row in rows if row.tokens and row.seconds]
    return Run(steps, peak_gb(), [row.held_out_loss for row in rows if row.held_out_loss is not None])


def with_trainer(job: Job, packs: list[Pack], options: argparse.Namespace) -> Run:
    encoder, samples = (
        Encoder(job.model, job.settings),
        sorted(itertools.chain(*packs), key=lambda row: len(row.tokens)),
    )
    tokens_per_step, moments = [], []

    def collate(batch: list) -> dict[str, torch.Tensor]:
        tokens = [torch.from_numpy(sample.tokens).long() for sample in batch]
        labels = [ids.where(torch.from_numpy(sample.learned), -100) for ids, sample in zip(tokens, batch, strict=True)]
        tokens_per_step.append(sum(map(len, tokens)))
        # The padding is at the end, so a causal model needs no mask, and attention can take its fastest kernel.
        inputs = {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(labels, True, -100)}
        if any(sample.images for sample in batch):  # the model leaves out the tiles of zeros
            tiles = [[torch.zeros(0, 3, TILE, TILE), *map(encoder.pixels, sample.images)] for sample in batch]
            inputs["pixel_values"] = pad_sequence(list(map(torch.cat, tiles)), True)
        return inputs

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if GPU:
                torch.cuda.synchronize()
            moments.append(time.perf_counter())

        on_train_begin = on_step_end

    if options.tuned_allocator:  # what preloading tcmalloc is advised for
        keep_freed_memory()
    arguments = transformers.TrainingArguments(
        str(WORK / "trainer"),
        num_train_epochs=1,
        per_device_train_batch_size=options.batch,
        learning_rate=job.settings.optimiser.learning_rate,
        optim="adamw_torch_fused",
        bf16=options.precision == "mixed",
        use_cpu=not GPU,
        train_sampling_strategy="sequential",
        dataloader_pin_memory=GPU,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        EMBEDDED_MODEL, dtype=torch.float32, attn_implementation="sdpa"
    )
    trainer = transformers.Trainer(model, arguments, collate, samples, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    seconds = [later - earlier for earlier, later in itertools.pairwise(moments)]
    return Run(list(zip(tokens_per_step, seconds, strict=True)), peak_gb(), [])


def in_fresh_process(name: str, function: Callable[..., Run], *arguments: Any) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        run = fresh.submit(function, *arguments).result()
    print(
        f"{name}: {len(run.steps)} steps in {sum(seconds for _, seconds in run.steps):.1f} s, {run.speed():,.0f} real "
        f"tokens per second ({run.speed(1):,.0f} without the first step), {run.peak_gb:.1f} GB at the peak",
        flush=True,
    )
    return run


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000 if GPU else 200, help="at least this many")
    parser.add_argument("--data", choices=MIXTURES, default="mixed")
    parser.add_argument("--batch", type=int, default=8, help="samples in a step of the Trainer")
    # A CPU without bfloat16 instructions emulates them, which slows both sides many times over.
    fastest = "mixed" if GPU or has_bfloat16() else "float32"
    parser.add_argument("--precision", choices=("mixed", "float32"), default=fastest, help="of both sides")
    parser.add_argument("--speed-only", action="store_true", help="no held-out loss, and no run in float32")
    parser.add_argument("--compile", action="store_true", help="compile jori's layers, though the run is short")
    parser.add_argument("--tuned-allocator", action="store_true", help="give the Trainer jori's settings of malloc")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    shutil.rmtree(WORK, ignore_errors=True)
    write_data()
    packs = packs_for(make_job(options, options.precision, 1), options.samples)
    job, samples = make_job(options, options.precision, len(packs)), list(itertools.chain(*packs))
    lengths = sorted(len(sample.tokens) for sample in samples)
    print(
        f"{len(samples)} samples of {lengths[0]} to {lengths[-1]} tokens (median {lengths[len(lengths) // 2]}), "
        f"{sum(bool(sample.images) for sample in samples)} with a photo, {sum(lengths):,} tokens in all",
        flush=True,
    )
    ours, theirs = (
        in_fresh_process("jori", with_jori, job),
        in_fresh_process("Trainer", with_trainer, job, packs, options),
    )
    if {sum(tokens for tokens, _ in run.steps) for run in (ours, theirs)} != {sum(lengths)}:
        raise SystemExit("The two sides did not train on the same tokens.")
    print(f"jori's lead: {ours.speed() / theirs.speed():.2f}x over all steps", flush=True)
    if not options.speed_only and options.precision == "mixed":
        exact = in_fresh_process("jori in float32", with_jori, make_job(options, "float32", len(packs)))
        for name, run in (("bfloat16", ours), ("float32", exact)):
            print(f"Held-out loss in {name}:", " to ".join(f"{loss:.4f}" for loss in run.held_out_losses))


if __name__ == "__main__":
    main()
