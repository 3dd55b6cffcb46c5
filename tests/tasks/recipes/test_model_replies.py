"""The parsers on a capable model's replies to the recipes' own prompts, in English and Korean."""

import json
from pathlib import Path
from typing import get_args

import pytest

from jori.infra.models.client import _validated
from jori.schemas.pdf import ReasoningType
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.recipes.pdf import replies as pdf
from jori.tasks.recipes.reasoning import problems, traces
from jori.tasks.recipes.reasoning.context import LETTERS, Problem
from jori.tasks.recipes.reasoning.leaks import leak_in

REPLIES = list(map(json.loads, Path(__file__).with_name("model_replies.jsonl").read_text("utf-8").splitlines()))


def replies(**wanted):
    found = [row for row in REPLIES if wanted.items() <= row.items()]
    assert found
    return found


@pytest.mark.parametrize("row", replies(kind="choice"))
def test_a_check_names_its_option_or_none(row):
    assert read_choice(row["reply"], row["options"]) == (row["answer"] and LETTERS.index(row["answer"]))


@pytest.mark.parametrize("row", replies(kind="trace"))
def test_a_sound_trace_is_split_and_passes_the_filters(row):
    problem = Problem(name="q1", level="single", question=row["question"], options=row["options"])
    thinking, choice = traces._split_reply(row["reply"], problem)
    assert LETTERS[choice] == row["answer"] and "<" not in thinking
    assert traces._flaw(thinking, choice) is None and leak_in(thinking, problem.text) is None


@pytest.mark.parametrize("row", replies(kind="json"))
def test_a_reply_fits_its_schema_and_loses_no_field(row):
    schema = next(vars(module)[row["schema"]] for module in (pdf, problems, traces) if row["schema"] in vars(module))
    if row["schema"] == "ReasoningQuestion" and "possible" in json.loads(row["reply"]):  # a chunk's further question
        schema = pdf.declinable_question(row["schema"], get_args(ReasoningType))
    assert _validated(schema, row["reply"]).model_dump(exclude_unset=True) == json.loads(row["reply"])


def test_written_questions_and_chains_pass_the_checks_of_their_form():
    written = [
        one for row in replies(schema="Questions") for one in _validated(problems.Questions, row["reply"]).questions
    ]
    chains = [one for row in replies(schema="Chains") for one in _validated(problems.Chains, row["reply"]).problems]
    known = [Problem(name=f"q{number}", level="single") for number in range(10)]
    drafts = [problems._draft_problem("q", "single", one) for one in written]
    drafts += [problems._composed_problem("c", chain, known, 3) for chain in chains]
    assert written and chains and [draft.verdict for draft in drafts] == [None] * len(drafts)


@pytest.mark.parametrize("row", replies(kind="pdf_trace"))
def test_the_thinking_on_a_pdf_ends_before_the_line_with_the_answer(row):
    thinking, _, last_line = row["reply"].strip().rpartition("\n")
    assert last_line.startswith(("Answer:", "답:")) and pdf.thinking_in(row["reply"]) == thinking.strip()
