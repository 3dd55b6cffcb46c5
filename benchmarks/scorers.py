"""How often evaluate's scorers give the official verdict: python -m benchmarks.scorers CLONES

CLONES is as for published_benchmarks.py. The official functions are taken from those clones and run as they are, so
read them first. jori's side goes through a layout's reader and the scoring of a run. It fails below 99%.
"""

import ast
import contextlib
import copy
import io
import json
import logging
import os
import random
import re
import string
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import pandas as pd

from benchmarks.published_benchmarks import (
    LLAVA_RESULTS,
    as_tsv,
    mmbench_sheet,
    mmstar_sheet,
    published,
    read_items,
    rows_of,
)
from jori.infra.models.service import BadReply
from jori.tasks.evaluation.items import Item
from jori.tasks.evaluation.judging import read_verdict
from jori.tasks.evaluation.layouts import LAYOUTS
from jori.tasks.evaluation.scoring import Answered, reply_row, with_circular_scores

KIT, LMMS, LLAVA = "open-compass/VLMEvalKit", "EvolvingLMMs-Lab/lmms-eval", "haotian-liu/LLaVA"
OCR, OCR_REPLIES_COMMIT = "Yuliang-Liu/MultimodalOCR", "e22b12b"
OCR_MODELS, REPLIES_PER_MODEL = ("T5", "opt", "mPLUG", "OpenFlamingo", "LLaVA"), 1000
Verdicts = Iterator[tuple[Any, Any, Any]]  # the reply, jori's verdict and the official one
rng = random.Random(0)


def official(repository: str, path: str, **names: Any) -> SimpleNamespace:
    """A file's functions, classes and patterns, without its imports and whatever else it would run."""
    tree = ast.parse(published(repository, path))
    is_plain = lambda node: isinstance(node, ast.Assign) and "re.compile" in ast.unparse(node)  # noqa: E731
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef) or is_plain(node)]
    quiet = SimpleNamespace(error=lambda *_: None, info=logging.debug)
    scope = {"re": re, "json": json, "os": os, "cp": copy, "string": string, "pd": pd, "logger": quiet} | names
    for node in tree.body:
        node.decorator_list = []
        with contextlib.suppress(NameError):  # a class whose base is not needed here
            exec("from __future__ import annotations\n" + ast.unparse(node), scope)
    return SimpleNamespace(**scope)


def official_loop(repository: str, path: str, holding: str) -> Any:
    """For a scorer that is a loop within a script."""
    loops = (node for node in ast.walk(ast.parse(published(repository, path))) if isinstance(node, ast.For))
    return compile(next(code for code in map(ast.unparse, loops) if holding in code), path, "exec")


def score(item: Item, reply: str) -> float:
    return reply_row(None, {}, item, Answered(reply))["score"]


def scored(layout: str, reply: str, **fields: Any) -> float:
    return score(LAYOUTS[layout].read({"question": "What?", "image": "a.jpg"} | fields, "file"), reply)


def ocr_replies(dataset: str) -> Iterator[tuple[str, Any]]:
    for model in OCR_MODELS:
        rows = rows_of(published(OCR, f"answer_save/{model}/{dataset}.json", OCR_REPLIES_COMMIT))
        yield from ((row["answer"], row["gt_answers"]) for row in rng.sample(rows, REPLIES_PER_MODEL))


def anls() -> Verdicts:
    theirs = official(LMMS, "lmms_eval/api/metrics.py").anls
    for reply, keys in ocr_replies("docVQA"):
        yield reply, scored("docvqa", reply, answers=keys), theirs(keys, [reply])["anls"]


def exact_match() -> Verdicts:
    theirs = official(KIT, "vlmeval/dataset/utils/vqa_eval.py", istype=lambda *_: True).process_line
    for reply, keys in ocr_replies("docVQA"):
        line = {"answer": repr(keys), "prediction": reply}
        yield reply, scored("short", reply, answer=repr(keys)), max(theirs(line, "accuracy")["match"])


def vqa_accuracy() -> Verdicts:
    theirs = official(LLAVA, "llava/eval/m4c_evaluator.py", tqdm=iter).TextVQAAccuracyEvaluator()
    keys = rows_of(published("Linvyl/DAM-QA", "data/textvqa/textvqa_val_updated.jsonl"))
    by_question = {(row["image"][:-4], row["question"].lower()): [a["answer"] for a in row["answer"]] for row in keys}
    replies = rows_of(published(LLAVA, f"{LLAVA_RESULTS}/textvqa/answers/llava-v1.5-13b.jsonl"))
    pairs = [(row["text"], by_question[row["question_id"], row["prompt"].split("\n")[0].lower()]) for row in replies]
    for reply, answers in [*pairs, *ocr_replies("textVQA")]:
        verdict = theirs.eval_pred_list([{"pred_answer": reply, "gt_answers": answers}])
        yield reply, scored("textvqa", reply, answers=answers), verdict


def relaxed_accuracy() -> Verdicts:
    theirs = official(LMMS, "lmms_eval/tasks/chartqa/utils.py").relaxed_correctness
    for reply, keys in ocr_replies("docVQA"):
        yield reply, scored("chartqa", reply, answer=[keys[0]]), theirs(reply.strip(), keys[0])


def relaxed_accuracy_varied() -> Verdicts:
    theirs = official(LMMS, "lmms_eval/tasks/chartqa/utils.py").relaxed_correctness
    for row in rows_of(published("Linvyl/DAM-QA", "data/chartqa/test_human.jsonl")):
        key = row["answer"]
        replies = [key, key.upper(), f"{key}.", f"{key}%", f"${key}", f"It is {key}", f"**{key}**"]
        if re.fullmatch(r"-?\d+\.?\d*", key):
            near = float(key) * rng.choice([0.94, 0.95, 0.96, 1.04, 1.05, 1.06, -1])
            replies += [f"{near:g}", f"{near * 100:.1f}%", f"{near:,.0f}", f"{near:e}"]
        for reply in rng.sample(replies, 2):
            yield reply, scored("chartqa", reply, answer=key), theirs(reply, key)


def ocrbench() -> Verdicts:
    loop = official_loop(OCR, "OCRBench/example.py", "HME100k")
    types = {"docVQA": "Doc-oriented VQA", "IIIT5K": "Regular Text Recognition"}
    for dataset, type in (types | {"HME": "Handwritten Mathematical Expression Recognition"}).items():
        for reply, keys in ocr_replies(dataset):
            # No published reply has a formula right, so every other one gets its key, with other spaces or case.
            if dataset == "HME" and rng.random() < 0.5:
                reply = f"${rng.choice([keys.replace(' ', ''), keys.upper(), keys])}$"
            row = {"type": type, "dataset_name": dataset.replace("HME", "HME100k"), "answers": keys, "predict": reply}
            exec(loop, {"data": [row]})
            yield reply, scored("ocrbench", reply, answers=keys, type=type), row["result"]


def yes_no() -> Verdicts:
    punctuation = official(KIT, "vlmeval/smp/misc.py").process_punctuation
    theirs = official(KIT, "vlmeval/dataset/utils/yorn.py", process_punctuation=punctuation).YOrN_Extraction
    for name in ("pope", "MME", "gqa"):  # GQA's are mostly other words
        folder = "answers/llava_gqa_testdev_balanced" if name == "gqa" else "answers"
        for row in rows_of(published(LLAVA, f"{LLAVA_RESULTS}/{name}/{folder}/llava-v1.5-13b.jsonl"))[:2000]:
            key = rng.choice(["Yes", "No"])
            yield row["text"], scored("yes-no", row["text"], answer=key), theirs(row["text"]) == key


def mmstar() -> Verdicts:
    sheet, loop = (
        mmstar_sheet(),
        official_loop("MMStar-Benchmark/MMStar", "eval/vlmeval/evaluate/mmstar.py", "predict[0]"),
    )
    for item, row in zip(read_items({"MMStar.tsv": as_tsv(sheet)}), sheet.to_dict("records"), strict=True):
        right, seen = (defaultdict(lambda: defaultdict(int)) for _ in range(2))
        exec(loop, {"lines": [row], "tqdm": iter, "MMStar_score_l2": right, "MMStar_counter": seen})
        yield row["prediction"], score(item, row["prediction"]), right[row["category"]][row["l2_category"]]


def circular() -> Verdicts:
    can_infer = official(KIT, "vlmeval/utils/matching_util.py").can_infer
    theirs = official(KIT, "vlmeval/dataset/utils/multiple_choice.py", can_infer=can_infer).eval_circular_group
    sheet = mmbench_sheet()
    items = read_items({"MMBench_DEV_EN.tsv": as_tsv(sheet)})
    rows = [reply_row(None, {}, item, Answered(reply)) for item, reply in zip(items, sheet["prediction"], strict=True)]
    ours = {
        row["id"]: row["scores"][0]["sum"] for row in with_circular_scores(items, rows) if row["scores"][0]["weight"]
    }
    sheet = sheet.replace("", None).assign(GT=sheet["answer"])
    for index, passes in sheet.groupby(sheet["index"] % 10**6):
        yield index, ours.get(str(index)), theirs(None, passes)["hit"]


def options_in_sentences() -> Verdicts:
    """Where VLMEvalKit's rules find an option. It gives the other replies to GPT, as jori does to its extractor."""
    theirs = official(KIT, "vlmeval/utils/matching_util.py").can_infer
    for row in rows_of(published("MMMU-Benchmark/MMMU", "mmmu-pro/output/gpt-4o_standard(10 options)_direct.jsonl")):
        options = dict(zip(string.ascii_uppercase, map(str, ast.literal_eval(row["options"])), strict=False))
        if pick := theirs(row["response"], dict(options)):
            yield (
                row["response"],
                scored("vlmevalkit", row["response"], answer=row["answer"], **options),
                pick == row["answer"],
            )


def mm_niah() -> Verdicts:
    vqa = official("OpenGVLab/MM-NIAH", "utils/tools.py").VQAEval()
    theirs = official("OpenGVLab/MM-NIAH", "calculate_scores.py", vqa=vqa).is_correct
    cases: list[tuple[str, Any]] = [(reply, keys[0]) for reply, keys in ocr_replies("textVQA")][::5]
    for _ in range(500):
        letter, counts = rng.choice("ABCD"), [rng.randrange(3) for _ in range(3)]
        picks = [
            letter,
            f"{letter}.",
            f"**{letter}**",
            f"The answer is {letter}.",
            f"({letter})",
            f"{letter}. A cat",
            "2",
        ]
        lists = [
            f"{counts}",
            f"```json\n{counts}\n```",
            f'{{"apple": {counts}}}',
            f"{counts[:2]}.",
            f"It is {counts}",
            "2",
        ]
        cases += [(rng.choice(picks), rng.randrange(4)), (rng.choice(lists), [rng.randrange(3) for _ in range(3)])]
    for reply, key in cases:
        row = {"images_list": [], "context": "Text.", "meta": {"choices": list("wxyz") if type(key) is int else None}}
        with contextlib.redirect_stdout(io.StringIO()):
            verdict = theirs(key, reply)
        yield reply, scored("mm-niah", reply, answer=key, **row), verdict


def verdict_of(kind: str, reply: str) -> tuple[float, ...] | None:
    try:
        return next(iter(read_verdict(kind, reply).values()))
    except BadReply:
        return None


def _judge(reply: str) -> SimpleNamespace:
    return SimpleNamespace(generate=lambda *_, **__: reply)


def mm_vet_judge() -> Verdicts:
    theirs = official(KIT, "vlmeval/dataset/utils/mmvet.py").MMVet_auxeval
    for model in ("7b", "13b"):
        grades = json.loads(
            published(LLAVA, f"{LLAVA_RESULTS}/mm-vet/results/llava-v1.5-{model}_gpt-4-grade-3runs.json")
        )
        for reply in (reply for grade in grades.values() for reply in grade["content"]):
            verdict = theirs(_judge(reply), dict.fromkeys(("question", "answer", "prediction"), ""))["score"]
            yield reply, (verdict_of("mm_vet", reply) or [None])[0], verdict


def llava_bench_judge() -> Verdicts:
    theirs = official(LLAVA, "llava/eval/eval_gpt_review_bench.py").parse_score
    for name in (f"llava-v1.5-{model}-eval{run}" for model in ("7b", "13b") for run in (1, 2, 3)):
        for row in rows_of(published(LLAVA, f"{LLAVA_RESULTS}/llava-bench-in-the-wild/reviews/{name}.jsonl")):
            reference, points = theirs(row["content"])
            yield row["content"], verdict_of("llava_bench", row["content"]), (points / 10, reference / 10)


def mia_bench_judge() -> Verdicts:
    theirs = official(KIT, "vlmeval/dataset/miabench.py").process_rawscore
    for row in rows_of(published("apple/ml-mia-bench", "instruction_benchmark_all.json")):
        points = [(rng.randint(0, weight), weight) for weight in row["component_weight"]]
        parts = [f"score of component {n}: {got}/{most}" for n, (got, most) in enumerate(points, 1)]
        line = ", ".join([*parts, f"total score: {min(sum(got for got, _ in points), 10)}/10"])
        reply = rng.choice([str, str.capitalize, str.title])(line) + rng.choice(
            [".", ".\n\nIt has 2 of 3.", "", ". Good."]
        )
        reply = reply if rng.random() < 0.9 else "I cannot grade this."
        try:
            verdict = theirs(list("abcdefg"), reply)["total_score"]
        except (ValueError, IndexError, UnboundLocalError):
            verdict = None
        yield reply, (verdict_of("mia_bench", reply) or [None])[0], verdict


def charxiv_judge() -> Verdicts:
    theirs = official(KIT, "vlmeval/dataset/charxiv.py").auxeval
    for row in json.loads(published("princeton-nlp/CharXiv", "data/reasoning_val.json")).values():
        fields = [("extracted_answer", row["answer"]), ("score", rng.choice([0, 1, 1.0]))]
        reply = json.dumps(dict(rng.sample(fields, 2)), indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
        reply = reply if rng.random() < 0.9 else "The answer is right."
        verdict = theirs(_judge(reply), {"grading_query": "", "prediction": ""})
        failed = verdict["extracted_answer"] == "Failed to parse response"
        yield reply, (verdict_of("charxiv", reply) or [None])[0], None if failed else verdict["score"]


def koffvqa_judge() -> Verdicts:
    theirs = official("maum-ai/KOFFVQA", "src/utils.py").parse_score
    endings = [
        "Score: {}",
        "**Score: {}**",
        "Total: 3 + 4 = {}.",
        "최종 점수: {}점",
        "Final score:\n{}\n",
        "So {} points.",
    ]
    for _ in range(300):
        reasons = "".join(f"{n}. Criterion {n} earns {rng.randrange(5)} points.\n" for n in range(1, rng.randrange(5)))
        reply = reasons + rng.choice(endings).format(rng.randrange(11))
        yield reply, (verdict_of("koffvqa", reply) or [None])[0], theirs(reply) / 10


REAL = (anls, exact_match, vqa_accuracy, relaxed_accuracy, yes_no, mmstar, circular, options_in_sentences)
REAL += (mm_vet_judge, llava_bench_judge)
VARIED = (ocrbench, relaxed_accuracy_varied, mm_niah, mia_bench_judge, charxiv_judge, koffvqa_judge)


def _agree(ours: Any, theirs: Any) -> bool:
    return abs(ours - theirs) < 1e-9 if all(isinstance(one, int | float) for one in (ours, theirs)) else ours == theirs


def measure(check: Callable[[], Verdicts]) -> float:
    rng.seed(0)
    verdicts = list(check())
    differing = [verdict for verdict in verdicts if not _agree(*verdict[1:])]
    share, credited = 1 - len(differing) / len(verdicts), sum(bool(theirs) for *_, theirs in verdicts)
    replies = "published" if check in REAL else "partly or all varied"
    print(f"{check.__name__:25}{replies:22}{len(verdicts):8,}{credited:10,}{share:11.2%}", flush=True)
    for reply, ours, theirs in differing[:3]:
        print(f"    {str(reply)[:100]!r}: jori {ours}, official {theirs}")
    return share


if __name__ == "__main__":
    print(f"{'scorer':25}{'replies':22}{'count':>8}{'above 0':>10}{'agreement':>11}")
    chosen = [check for check in REAL + VARIED if check.__name__ in sys.argv[2:] or not sys.argv[2:]]
    sys.exit(min(list(map(measure, chosen))) < 0.99)
