"""The rows that one image gives in each table."""

from collections.abc import Iterator
from typing import Any

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import exchange, without_marks
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.reasoning.pairs import pairs_of
from jori.tasks.recipes.reasoning.records import LETTERS, Problem, Study
from jori.tasks.recipes.reasoning.setup import Setup
from jori.tasks.recipes.reasoning.traces import as_reply, students_prompt

Row = tuple[str, dict[str, Any]]  # its table, and its columns


def study_rows(setup: Setup, source: dict[str, Any], study: Study) -> Iterator[Row]:
    """`source` is the image's row as it was read, with its `path`."""
    image = study.model_dump(include={"hash", "width", "height"}) | {"location": source["path"]}
    problem = study.verdict.reason if study.verdict and study.verdict.stage == "image" else None
    common = {name: source[name] for name in ("source_file", "source_row")} | {
        "image_id": source["id"],
        "images": [image | {"reference": reference, "problem": problem} for reference in source["images"] or ()],
    }

    def judged(id: str, unit: str, verdict: Verdict | None, text: str | None, **signals: Any) -> Iterator[Row]:
        row = common | {"id": id, "stage": None, "reason": None} | (verdict.model_dump() if verdict else {})
        if verdict and verdict.duplicate_of:
            row["duplicate_of"] = f"{source['id']}#{verdict.duplicate_of}"
        yield "signals", row | signals | {"unit": unit}
        if verdict:
            yield "rejected", row | {"excerpt": text and default_excerpt([text])}

    described = study.model_dump(include={"caption", "objects", "grounded_spread", "caption_spread"})
    yield from judged(source["id"], "images", study.verdict, study.caption, **described)
    for one in study.problems:
        id = f"{source['id']}#{one.name}"
        signals = one.model_dump(include={"level", "similarity", "agreement", "solve_rate"})
        yield from judged(
            id, "problems", one.verdict, one.text, **signals, objects=[one.object.model_dump()] if one.object else []
        )
        for number, trace in enumerate(one.traces, 1):
            added = trace.long.think[len(trace.short.think) :].lstrip(". \n") if trace.long else trace.short.think
            behaviours = trace.model_dump(include={"short_behaviours", "long_behaviours"})
            kind = _kind(one, trace.short.choice)
            yield from judged(
                f"{id}/t{number}", "traces", trace.verdict, added, level=one.level, kind=kind, **behaviours
            )
        if not one.verdict:
            yield from _training_rows(setup, source, study, one, id)


def _kind(problem: Problem, first_choice: int | None) -> str:
    return "confirmed" if first_choice == problem.right else "corrected"


def _training_rows(setup: Setup, source: dict[str, Any], study: Study, problem: Problem, id: str) -> Iterator[Row]:
    prompt = students_prompt(setup.prompts, study.language, problem)
    common = (
        problem.model_dump(include={"level", "question", "options", "solve_rate", "object", "agreement"})
        | {name: role.name for name, role in setup.roles.items()}
        | {"image_id": source["id"], "problem": id, "language": study.language, "answer": LETTERS[problem.right]}
        | {"messages": exchange([IMAGE_MARK], prompt, "")[:1], "images": [source["path"]]}
    )
    parts = [f"{source['id']}#{name}" for name in problem.parts]
    by_name = {one.name: one for one in study.problems}
    steps = [by_name[name].with_answer for name in problem.parts]  # a part may itself have been dropped since
    yield "problems", common | {"id": id, "parts": parts, "steps": steps, "rollouts": setup.settings.rollouts.count}
    for number, trace in enumerate(problem.traces, 1):
        if trace.long and not trace.verdict:
            own = {
                "think": trace.long.think,
                "short": trace.short.think,
                "cue": trace.cue,
                "kind": _kind(problem, trace.short.choice),
            }
            yield (
                "kept",
                common
                | own
                | {"id": f"{id}/t{number}", "messages": exchange([IMAGE_MARK], prompt, as_reply(trace.long))},
            )
    for number, (kind, *pair) in enumerate(pairs_of(problem, setup.settings.traces.min_length_ratio), 1):
        chosen, rejected = ([{"role": "assistant", "content": without_marks(as_reply(thought))}] for thought in pair)
        yield "preferences", common | {"id": f"{id}/p{number}", "kind": kind, "chosen": chosen, "rejected": rejected}
