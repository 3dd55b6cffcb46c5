"""jori beside transformers' Trainer on SmolVLM-256M: python -m benchmarks.against_trainer [STEPS]

Both train every weight with fused AdamW, in float32 on a CPU and with bfloat16 compute on a GPU, on the very same
samples: exam questions, photo captions and blog posts. Only the steps are timed.
"""

import json
import multiprocessing
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.measuring import SHARED, work_folder
from jori.infra.signals import LocalStopRequests
from jori.schemas.models import EMBEDDED_MODEL
from jori.schemas.train import TrainSettings
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.job import Job
from jori.tasks.training.loop import train
from jori.tasks.training.packs import Sample
from jori.tasks.training.preparation import prepare_training
from tests.helpers import TEXT_ONLY, curate, write_jsonl

WORK, GPU = work_folder() / "against-trainer", torch.cuda.is_available()


def chat(question: str, answer: str, **fields: object) -> dict:
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


def make_job(steps: int) -> Job:
    shutil.rmtree(WORK / "out", ignore_errors=True)
    exams = map(json.loads, (SHARED / "data/multi_image/mmmu_pro_replies.jsonl").read_text().splitlines())
    write_jsonl(WORK / "exams.jsonl", [chat(f"{row['question']}\n{row['options']}", row["response"]) for row in exams])
    captions = json.loads(next((SHARED / "data/coco/annotations").glob("captions*")).read_text())["annotations"]
    rows = [chat("<image>Describe it.", one["caption"], image=f"{one['image_id']:012}.jpg") for one in captions]
    write_jsonl(WORK / "photos.jsonl", rows)
    curate(SHARED / "data/interleaved/opensource_guide.jsonl.gz", WORK / "posts", TEXT_ONLY)
    mixture = [
        {"source": str(WORK / "exams.jsonl"), "share": 0.5},
        {"source": str(WORK / "posts"), "share": 0.42},
        {"source": str(WORK / "photos.jsonl"), "share": 0.08, "image_root": str(SHARED / "data/coco/val2017")},
    ]
    settings = TrainSettings(
        model=EMBEDDED_MODEL,
        mixture=mixture,
        steps=steps,
        max_length=768,
        packs_a_step=3,  # about the tokens of the Trainer's batch of eight
        images={"max_pixels": 512 * 512},
        held_out={"share": 0},
    )
    return prepare_training(None, str(WORK / "out"), settings).job


def samples_of(job: Job, encoder: Encoder) -> list[Sample]:
    lanes = [Packer(job.plan, 0, number, encoder, None) for number in range(job.settings.packs_a_step)]
    return [sample for lane in lanes for _ in range(job.settings.steps) for sample in lane.next_pack()[0]]


def with_jori(job: Job) -> float:
    progress = train(job, lambda _: None, LocalStopRequests(announce=False))
    return sum(row.seconds or 0 for row in progress.steps)


def with_trainer(job: Job, by_length: bool) -> float:
    encoder = Encoder(job.model, job.settings)
    rows = [{"input_ids": sample.tokens.tolist(), "sample": sample} for sample in samples_of(job, encoder)]
    if by_length:  # its own grouping needs thousands of samples to come near this
        rows.sort(key=lambda row: len(row["input_ids"]))

    def collate(batch: list[dict]) -> dict[str, torch.Tensor]:
        tokens = [torch.tensor(row["input_ids"]) for row in batch]
        learned = [torch.from_numpy(row["sample"].learned) for row in batch]
        inputs = {
            "input_ids": pad_sequence(tokens, batch_first=True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True),
            "labels": pad_sequence([a.masked_fill(~b, -100) for a, b in zip(tokens, learned, strict=True)], True, -100),
        }
        if any(row["sample"].images for row in batch):  # the model leaves out the tiles of zeros
            tiles = [[torch.zeros(0, 3, 512, 512), *map(encoder.pixels, row["sample"].images)] for row in batch]
            inputs["pixel_values"] = pad_sequence(list(map(torch.cat, tiles)), batch_first=True)
        return inputs

    arguments = transformers.TrainingArguments(
        str(WORK / "trainer"),
        num_train_epochs=1,
        learning_rate=1e-5,
        optim="adamw_torch_fused",
        bf16=GPU,
        train_sampling_strategy="sequential" if by_length else "random",
        dataloader_pin_memory=GPU,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(EMBEDDED_MODEL, dtype=torch.float32)
    trainer = transformers.Trainer(model, arguments, collate, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    began = time.perf_counter()
    trainer.train()
    return time.perf_counter() - began


if __name__ == "__main__":
    job = make_job(int(sys.argv[1]) if sys.argv[1:] else 200 if GPU else 6)
    samples = samples_of(job, Encoder(job.model, job.settings))
    lengths = sorted(len(sample.tokens) for sample in samples)
    print(
        f"{len(samples)} samples of {lengths[0]} to {lengths[-1]} tokens (median {lengths[len(lengths) // 2]}), "
        f"{sum(bool(sample.images) for sample in samples)} with a photo, {sum(lengths):,} tokens in all",
        flush=True,
    )
    runs = {
        "jori": (with_jori,),
        "Trainer": (with_trainer, False),
        "Trainer, by length": (with_trainer, True),
    }
    for name, (function, *arguments) in runs.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds = fresh.submit(function, job, *arguments).result()
        print(f"{name}: {seconds:.1f} s, {sum(lengths) / seconds:,.0f} real tokens a second", flush=True)
