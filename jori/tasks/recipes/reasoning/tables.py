"""The tables of the reasoning flow, and an image's rows. Ids look like IMAGE, IMAGE#q3 or IMAGE#c1, and IMAGE#q3/t1."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jori.schemas.conversations import CONVERSATIONS, IMAGE_MARK, MESSAGE
from jori.schemas.manifest import TableTraits
from jori.schemas.reasoning import ReasoningSettings
from jori.schemas.tables import IMAGE, PARSED, REJECTED, VERDICT, extended
from jori.tasks.data.conversations.conversation import exchange, without_marks
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.rules import PLUGIN_STAGE, Verdict, with_verdicts
from jori.tasks.engine.tables import TableSpec
from jori.tasks.recipes.reasoning.context import LETTERS, ImageResult, Problem, Thought, Trace
from jori.tasks.recipes.reasoning.options import BLIND_RULES, blind_rule_scores
from jori.tasks.recipes.reasoning.traces import as_reply, student_prompt

_TEXTS = pa.list_(pa.string())
_PROBLEM_SIGNALS = ("similarity", "blind_solve_rate", "agreement", "image_agreement", "solve_rate")
# A box is [x1, y1, x2, y2].
OBJECT = pa.struct({"tag": pa.string(), "box": pa.list_(pa.float64())})

# An image as it was read, in the step cache. `objects` is null if none were given, and empty if there are none.
PHOTOS = extended(
    PARSED,
    image_root=pa.string(),
    images=_TEXTS,  # its one image, as the source names it
    caption=pa.string(),
    objects=pa.list_(OBJECT),
    in_pixels=pa.bool_(),  # of the upright image; otherwise its boxes run from 0 to 1
)

# `level` is single or composed. `answer` is a letter. `messages` is the user's turn alone in `problems` and
# `preferences`, and `box` runs from 0 to 1.
_PROBLEM = {
    "image_id": pa.string(),
    "level": pa.string(),
    "language": pa.string(),
    "question": pa.string(),
    "options": _TEXTS,
    "answer": pa.string(),
    "solve_rate": pa.float64(),
}
PROBLEMS = extended(
    CONVERSATIONS,
    **_PROBLEM,
    object=OBJECT,
    parts=_TEXTS,
    steps=_TEXTS,
    agreement=pa.float64(),
    rollouts=pa.int32(),
    writer=pa.string(),
    solver=pa.string(),
)
# `think` is `short`, `cue` and what the thinker added. `kind` is corrected if `short` was wrong, and else confirmed.
TRACES = extended(
    CONVERSATIONS,
    problem=pa.string(),
    **_PROBLEM,
    think=pa.string(),
    short=pa.string(),
    cue=pa.string(),
    kind=pa.string(),
    writer=pa.string(),
    solver=pa.string(),
    thinker=pa.string(),
)
# `kind` is correctness or compactness.
PREFERENCES = extended(
    CONVERSATIONS,
    chosen=pa.list_(MESSAGE),
    rejected=pa.list_(MESSAGE),
    problem=pa.string(),
    **_PROBLEM,
    kind=pa.string(),
)

# Of one image's questions before dedup: the mean cosine distance of their pairs, and the share of near-duplicates.
SPREAD = pa.struct({"questions": pa.int32(), "distance": pa.float64(), "repeats": pa.float64()})
BEHAVIOURS = pa.struct({"subgoals": pa.int32(), "verification": pa.int32(), "backtracking": pa.int32()})
DROPPED = pa.struct({"purpose": pa.string(), "reason": pa.string(), "count": pa.int32()})
# A row for each image, problem and trace; `unit` says which, as the funnel does. All three have the one `images` entry.
# Spreads and behaviours are there for a sample of the images.
SIGNALS = extended(
    VERDICT,
    unit=pa.string(),
    image_id=pa.string(),
    images=pa.list_(IMAGE),
    caption=pa.string(),
    objects=pa.list_(OBJECT),
    grounded_spread=SPREAD,
    caption_spread=SPREAD,
    level=pa.string(),
    dropped_replies=pa.list_(DROPPED),
    blind_rules=pa.struct(dict.fromkeys(BLIND_RULES, pa.float64())),
    similarity=pa.float64(),
    blind_solve_rate=pa.float64(),
    agreement=pa.float64(),
    image_agreement=pa.float64(),
    solve_rate=pa.float64(),
    kind=pa.string(),
    short_behaviours=BEHAVIOURS,
    long_behaviours=BEHAVIOURS,
)
TABLES = {
    "kept": TableSpec(TRACES, TableTraits(kind="conversations")),
    "rejected": TableSpec(REJECTED),
    "signals": TableSpec(SIGNALS),
    "problems": TableSpec(PROBLEMS, TableTraits(kind="problems")),
    "preferences": TableSpec(PREFERENCES, TableTraits(kind="preferences")),
    # GRPO learns from the differences within a group of rollouts, and these problems had none.
    "solved_problems": TableSpec(PROBLEMS, TableTraits(kind="problems")),
}
PROBLEM_TABLES = ("problems", "solved_problems")

Columns = dict[str, Any]
Row = tuple[str, Columns]  # its table, and its columns
Pair = tuple[str, Thought, Thought]  # its kind, the chosen and the rejected


def problem_of_trace(trace_id: str) -> str:
    return trace_id.rpartition("/")[0]


def image_rows(recipe: Recipe[ReasoningSettings], source: Columns, result: ImageResult) -> Iterator[Row]:
    """`source` is the image's row as it was read, with its `path`."""
    image = result.model_dump(include={"hash", "width", "height"}) | {"location": source["path"]}
    image["problem"] = result.verdict.reason if result.verdict and result.verdict.stage == "image" else None
    common = {name: source[name] for name in ("source_file", "source_row")} | {
        "image_id": source["id"],
        "images": [image | {"reference": reference} for reference in source["images"] or ()],
    }

    def verdict_rows(id: str, unit: str, verdict: Verdict | None, text: str | None, **signals: Any) -> Iterator[Row]:
        row = common | {"id": id} | (verdict.model_dump() if verdict else {})
        if verdict and verdict.duplicate_of:
            row["duplicate_of"] = f"{source['id']}#{verdict.duplicate_of}"
        yield "signals", row | signals | {"unit": unit}
        if verdict:
            yield "rejected", row | {"excerpt": text and default_excerpt([text])}

    signals = result.model_dump(include={"caption", "objects", "grounded_spread", "caption_spread"})
    signals["dropped_replies"] = [(*key.split("/", 1), count) for key, count in sorted(result.dropped.items())]
    yield from verdict_rows(source["id"], "images", result.verdict, result.caption, **signals)
    for problem in result.problems:
        id = f"{source['id']}#{problem.name}"
        signals = problem.model_dump(include={"level", *_PROBLEM_SIGNALS})
        signals["blind_rules"] = blind_rule_scores(problem) if problem.options else None
        signals["objects"] = [problem.object.model_dump()] if problem.object else []
        yield from verdict_rows(id, "problems", problem.verdict, problem.text, **signals)
        for number, trace in enumerate(problem.traces, 1):
            added = trace.long.think[len(trace.short.think) :].lstrip(". \n") if trace.long else trace.short.think
            signals = trace.model_dump(include={"short_behaviours", "long_behaviours"})
            signals.update(level=problem.level, kind=_trace_kind(problem, trace))
            yield from verdict_rows(f"{id}/t{number}", "traces", trace.verdict, added, **signals)
        if not problem.verdict:
            yield from _training_rows(recipe, source, result, problem, id)


def _trace_kind(problem: Problem, trace: Trace) -> str:
    return "confirmed" if trace.short.choice == problem.right else "corrected"


def _training_rows(
    recipe: Recipe[ReasoningSettings], source: Columns, result: ImageResult, problem: Problem, id: str
) -> Iterator[Row]:
    prompt = student_prompt(recipe.prompts, result.language, problem)
    common = (
        problem.model_dump(include={"level", "question", "options", "solve_rate", "object", "agreement"})
        | {name: role.name for name, role in recipe.models.items()}
        | {"image_id": source["id"], "problem": id, "language": result.language, "answer": LETTERS[problem.right]}
        | {"messages": exchange([IMAGE_MARK], prompt, "")[:1], "images": [source["path"]]}
    )
    parts = [f"{source['id']}#{name}" for name in problem.parts]
    own = {"id": id, "parts": parts, "steps": problem.steps, "rollouts": recipe.settings.rollouts.count}
    yield "solved_problems" if problem.solve_rate == 1 else "problems", common | own
    for number, trace in enumerate(problem.traces, 1):
        if trace.long and not trace.verdict:
            columns = {
                "id": f"{id}/t{number}",
                "messages": exchange([IMAGE_MARK], prompt, as_reply(trace.long)),
                "think": trace.long.think,
                "short": trace.short.think,
                "cue": trace.cue,
                "kind": _trace_kind(problem, trace),
            }
            yield "kept", common | columns
    pairs: dict[str, Pair] = {}
    for pair in _candidate_pairs(problem, recipe.settings.traces.min_length_ratio):
        pairs.setdefault(pair[1].think, pair)  # no reply is chosen twice
    for number, (kind, *sides) in enumerate(pairs.values(), 1):
        chosen, rejected = ([{"role": "assistant", "content": without_marks(as_reply(side))}] for side in sides)
        yield "preferences", common | {"id": f"{id}/p{number}", "kind": kind, "chosen": chosen, "rejected": rejected}


def _candidate_pairs(problem: Problem, min_length_ratio: float) -> Iterator[Pair]:
    """Right over wrong, and short over long. Two that open alike differ only in what is to be learnt, so they lead."""
    for trace in problem.traces:
        short, long, began_right = trace.short, trace.long, trace.short.choice == problem.right
        if long is None:
            continue
        if trace.verdict:
            if began_right and trace.verdict.reason == "wrong":
                yield "correctness", short, long
        elif not began_right:
            yield "correctness", long, short
        elif len(long.think) >= min_length_ratio * len(short.think):
            yield "compactness", short, long
    # The last of each were the least likely to be continued, and so add most.
    right, wrong = problem.thoughts_that_end(right=True), problem.thoughts_that_end(right=False)
    if right and wrong:
        yield "correctness", right[-1], wrong[-1]


def without_dependents(tables: dict[str, pa.Table], traces: pa.Table) -> dict[str, pa.Table]:
    """`traces` have left `kept`. The pairs that hold one go too, and so do the problems that have no trace left."""
    tables = {name: spec.schema.empty_table() for name, spec in TABLES.items()} | tables
    gone = set(traces["problem"].to_pylist()) - set(tables["kept"]["problem"].to_pylist())
    replies = {
        (row["problem"], row["messages"][-1]["content"]) for row in traces.select(["problem", "messages"]).to_pylist()
    }
    pair_stays = [
        pair["problem"] not in gone
        and not any((pair["problem"], pair[side][0]["content"]) in replies for side in ("chosen", "rejected"))
        for pair in tables["preferences"].select(["problem", "chosen", "rejected"]).to_pylist()
    ]
    gone_ids = pa.array(gone, pa.string())
    signals = tables["signals"]
    signals_row_goes = pc.is_in(signals["id"], gone_ids)
    verdict = {"stage": PLUGIN_STAGE, "reason": "no_trace_left", "detail": "Plugins rejected all its kept traces."}
    signals = with_verdicts(signals, signals_row_goes.to_numpy(), verdict)
    rejected = signals.filter(signals_row_goes).select(VERDICT.names)
    questions = dict(zip(traces["problem"].to_pylist(), traces["question"].to_pylist(), strict=True))
    excerpts = [default_excerpt([questions[id]]) for id in rejected["id"].to_pylist()]
    rejected = rejected.append_column("excerpt", pa.array(excerpts, pa.string()))
    return tables | {
        "preferences": tables["preferences"].filter(pa.array(pair_stays, pa.bool_())),
        **{name: tables[name].filter(pc.invert(pc.is_in(tables[name]["id"], gone_ids))) for name in PROBLEM_TABLES},
        "signals": signals,
        "rejected": pa.concat_tables([tables["rejected"], rejected], promote_options="default"),
    }
