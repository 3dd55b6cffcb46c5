"""Every flow and command, by each way in and on each store, at one size and at ten times it.

python -m benchmarks.every_flow [WORD ...]     only the inputs whose flow or name has one of the words
"""

import json
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import boto3

from benchmarks import inputs
from benchmarks.measuring import JORI, timed, warm_up, work_folder
from jori.infra import storage
from tests import gui_runs, multi_image_runs, pdf_runs, reasoning_runs
from tests.helpers import read_table
from tests.model_server import ModelServer
from tests.seaweed import KEY, seaweedfs
from tests.served import Served
from tests.tiny_models import tiny_model

WORK = work_folder() / "every-flow"
MODEL = WORK / "model"
SIZES, STORES = (1, 10), ("disk", "S3")
DEPLOYED = (("disk", 1), ("S3", 10))


class Case(NamedTuple):
    flow: str
    name: str
    count: int  # at the small size
    fill: Callable[[Path, int], object]
    everywhere: bool = False  # also on S3, as a deployment, and with the commands that read its output


CASES = [
    Case("interleaved", "one-document files", 200, inputs.post_files, True),
    Case("interleaved", "12-megapixel photos in one Parquet file", 40, inputs.posts_holding_photos),
    Case("pdf", "one-page files", 50, inputs.pdfs, True),
    Case("pdf", "pages of one document", 100, lambda folder, count: inputs.pdfs(folder, 1, count)),
    Case("pdf", "copies of one file", 100, inputs.copies_of_a_pdf),
    Case("pdf", "12-megapixel scans", 20, inputs.scans),
    Case("benchmark", "documents of 60 pages", 1, partial(inputs.pdfs, pages=60), True),
    Case("gui", "4K JPEG screenshots", 15, inputs.large_screens, True),
    Case("gui", "samples on one screenshot", 500, inputs.one_screen),
    Case("gui", "one-sample files", 200, partial(inputs.one_screen, apart=True)),
    Case("multi-image", "rows in one JSON array", 2000, inputs.question_array, True),
    Case("multi-image", "one-row files", 200, inputs.question_files),
    Case("multi-image", "pairs of 12-megapixel photos", 20, inputs.questions_on_photos),
    Case("multi-image", "copies of two rows", 2000, inputs.one_question_repeated),
    Case("reasoning", "12-megapixel photos", 15, inputs.photos, True),
    Case("reasoning", "copies of one photo", 30, partial(inputs.photos, copies=True)),
    Case("train", "one-row files", 100, inputs.chat_files, True),
    Case("train", "rows in one JSON array", 20_000, inputs.chat_array),
    Case("evaluate", "12-megapixel photos", 20, partial(inputs.choices, large=True), True),
    Case("evaluate", "questions on 200 images", 1500, inputs.choices),
    Case("evaluate", "documents of 50 pages", 1, inputs.questions_on_pdfs),
    Case("ablation", "items, scored three times", 10, inputs.chats_and_choices, True),
    Case("pipeline", "documents", 2000, inputs.posts, True),
]
# A threshold that `jori tune` takes.
TUNED = {"interleaved": "quality.min_words=60", "gui": "cross_check.distance=0.03", "multi-image": "share=0.2"}
TUNED |= dict.fromkeys(("pdf", "benchmark"), "questions.min_confidence=0.8") | {
    "reasoning": "compose.min_agreement=0.5"
}


@contextmanager
def scripted_servers() -> Iterator[dict[str, dict[str, Any]]]:
    """Each flow's settings. The servers answer at once, so the time is jori's own."""
    scripts = {
        "pdf": (pdf_runs.script(), ("small", "large"), pdf_runs.servers),
        "gui": (gui_runs.as_told, gui_runs.MODELS, gui_runs.verifiers),
        "multi-image": (multi_image_runs.script(needed=[1]), ("large",), multi_image_runs.verifier),
        "reasoning": (reasoning_runs.script(), reasoning_runs.MODELS, reasoning_runs.servers),
        "evaluate": (lambda call: "B", ("small",), lambda server: pdf_runs.servers(server)[:2]),
    }
    with ExitStack() as stack:
        settings: dict[str, dict[str, Any]] = {}
        for flow, (script, models, assignments) in scripts.items():
            server = stack.enter_context(ModelServer(script, models, keep_bodies=False))
            settings[flow] = dict(assignment.split("=") for assignment in assignments(server))
        settings["reasoning"] |= {"dedup.max_similarity": None, "measures.images": 0}
        settings["evaluate"]["models.default.revision"] = "1"
        yield settings | {"benchmark": settings["pdf"], "interleaved": {"images.min_images": 0}}


def parameters(case: Case, size: int, store: str, servers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Makes the input if it is not there yet, and names a new output."""
    name = "".join(filter(str.isalnum, f"{case.flow}{case.name}{case.count * size}"))
    if not (source := WORK / name).exists():
        source.mkdir(parents=True)
        case.fill(source, case.count * size)
    root = str(WORK) if store == "disk" else "s3://bench"
    if not storage.list_files(f"{root}/{name}"):
        files = storage.list_files(str(source))
        storage.overlapped(
            root, lambda one: storage.write(one.path.replace(str(WORK), root), storage.read(one.path)), files
        )
    given, train = f"{root}/{name}", {"model": str(MODEL), "steps": 10 * size, "max_length": 512, "packs_a_step": 2}
    scoring = {"benchmarks": [{"source": f"{given}/choices"}], "max_tokens": 2}
    own = {
        "train": train,
        "ablation": {"train": train, "variants": {"token": {"average": "token"}}, "evaluate": scoring},
        "pipeline": {"train": train, "curate": {"interleaved": {"settings": servers["interleaved"]}}},
    }
    output = f"{root}/outputs/{uuid.uuid4().hex}"
    return {
        "source": given + "/chats" * (case.flow == "ablation"),
        "output": output,
        "settings": (servers | own)[case.flow],
    }


def on_the_command_line(case: Case, given: dict[str, Any]) -> dict[str, float]:
    (config := WORK / "settings.yaml").write_text(json.dumps(given["settings"]))
    output = given["output"]
    run = "run", case.flow, "--source", given["source"], "--output", output, "--config", config
    first = timed(JORI, *run)
    commands: dict[str, tuple[Any, ...]] = {"again": run, "show": ("show", output), "gc": ("gc", output)}
    if case.flow in TUNED:
        table = "items" if case.flow == "benchmark" else "kept"
        commands["show ID"] = "show", output, read_table(output, table)[-1]["id"]
        commands["tune"] = "tune", output, "--set", TUNED[case.flow]
        commands["export"] = "export", output, "--format=jsonl", f"--table={table}", f"--to={output}-export"
        commands["export"] += ("--coordinates=0-1",) * (case.flow == "gui")
    others = {name: timed(JORI, *command).seconds for name, command in commands.items() if case.everywhere}
    return {"run": first.seconds, "MB": first.largest_process_mb, **others}


def as_a_deployment(served: Served, case: Case, given: dict[str, Any]) -> float:
    began = time.perf_counter()
    state = served.ended(served.ask(f"{case.flow}/default", **given).raise_for_status().json())
    assert state["type"] == "COMPLETED", state
    return time.perf_counter() - began


def print_tables(cases: list[Case], times: dict[tuple[str, str, str, str, int], float]) -> None:
    def cell(case: Case, what: str, store: str) -> str:
        found = [times.get((case.flow, case.name, what, store, size)) for size in SIZES]
        return " → ".join(f"{one:,.{0 if what == 'MB' else 1}f}" for one in found if one is not None)

    print(
        "\n| flow | input | disk | S3 | deployed: small, disk | large, S3 | largest process, MB |\n" + "|---" * 7 + "|"
    )
    for case in cases:
        ways = [cell(case, what, store) for what in ("run", "deployed") for store in STORES]
        counts = f"{case.count:,} → {10 * case.count:,} {case.name}"
        print("", f"`{case.flow}`", counts, *ways, cell(case, "MB", "disk"), "", sep=" | ")
    commands = ("again", "show", "show ID", "tune", "export", "gc")
    print(f"\n| output of | store | {' | '.join(commands)} |\n" + "|---" * 8 + "|")
    for case in (case for case in cases if case.everywhere):
        for store in STORES:
            print("", f"`{case.flow}`", store, *(cell(case, what, store) for what in commands), "", sep=" | ")


def main(words: list[str]) -> None:
    cases = [case for case in CASES if not words or any(word in f"{case.flow} {case.name}" for word in words)]
    if not MODEL.exists():
        tiny_model(MODEL, "qwen3_vl")
    warm_up(WORK)
    times: dict[tuple[str, str, str, str, int], float] = {}

    def note(case: Case, store: str, size: int, found: dict[str, float]) -> None:
        times.update({(case.flow, case.name, what, store, size): value for what, value in found.items()})
        print(case.flow, case.name, store, size, {what: round(one, 1) for what, one in found.items()}, file=sys.stderr)
        shutil.rmtree(WORK / "outputs", ignore_errors=True)

    with tempfile.TemporaryDirectory() as folder, seaweedfs(Path(folder)) as endpoint, scripted_servers() as servers:
        os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=KEY)
        os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
        boto3.client("s3").create_bucket(Bucket="bench")
        runs = [(case, store, size) for case in cases for store in STORES[: 1 + case.everywhere] for size in SIZES]
        for case, store, size in runs:
            note(case, store, size, on_the_command_line(case, parameters(case, size, store, servers)))
        with closing(Served(Path(folder), {})) as served:
            served.start()
            # Being deployed costs the same for any input, so the lightest and the heaviest run will do.
            for case, store, size in (run for run in runs if run[0].everywhere and run[1:] in DEPLOYED):
                note(
                    case,
                    store,
                    size,
                    {"deployed": as_a_deployment(served, case, parameters(case, size, store, servers))},
                )
    print_tables(cases, times)


if __name__ == "__main__":
    main(sys.argv[1:])
