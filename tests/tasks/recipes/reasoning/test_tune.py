"""`jori tune` on the reasoning flow, checked against the runs that it forecasts."""

import random

import pytest

from jori.infra.errors import UserError
from jori.infra.plurals import count_of
from jori.infra.settings import load_settings
from jori.schemas.reasoning import ReasoningSettings
from tests.helpers import forecast
from tests.model_server import ModelServer
from tests.reasoning_runs import MODELS, letters, run_reasoning, script, write_photos

BASE = "rollouts.count=4", "rollouts.max_solve_rate=0.75", "measures.images=0"


def unsure(call):
    return f"<answer>{letters(call)[random.Random(call.body['seed']).random() < 0.4]}</answer>"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = write_photos(tmp_path_factory.mktemp("source"), 8)

    def run(*assignments):
        output = tmp_path_factory.mktemp("output")
        with ModelServer(script(check=unsure, blind=lambda call: "<answer>A</answer>"), MODELS) as server:
            return str(output), run_reasoning(source, output, server, *BASE, *assignments).manifest

    return run


@pytest.fixture(scope="module")
def stored(run):
    return run()


def tune(stored, *assignments):
    return forecast(*stored, load_settings(ReasoningSettings, None, assignments, stored[1].settings))


@pytest.mark.parametrize("assignments", [(), ("dedup.max_similarity=0.5",), ("workers=1",)])
def test_what_changes_no_verdict_gives_the_same_funnel(stored, assignments):
    assert tune(stored, *assignments) == (stored[1].stages, [])


@pytest.mark.parametrize(
    "assignments",
    [
        ("compose.min_agreement=1",),
        ("rollouts.max_solve_rate=0.25",),
        ("compose.min_agreement=1", "rollouts.max_solve_rate=0.5"),
    ],
)
def test_tighter_thresholds_are_exact(run, stored, assignments):
    stages, unknown = tune(stored, *assignments)
    assert stages == run(*assignments)[1].stages != stored[1].stages and not unknown


@pytest.mark.parametrize(
    ("assignment", "stage", "sentence"),
    [
        ("dedup.max_similarity=0.1", "dedup", "would now be rejected by dedup"),
        ("blind.max_solve_rate=0", "blind", "would now fail a check"),
        ("compose.min_agreement=0", "compose", "from composition would come back"),
        ("rollouts.max_solve_rate=null", "rollouts", "would come back whose traces"),
    ],
)
def test_what_needs_new_replies_is_said_to_be_unknown(stored, assignment, stage, sentence):
    stages, unknown = tune(stored, assignment)
    before, after = (next(one.rejected for one in own if one.name == stage) for own in (stored[1].stages, stages))
    assert len(unknown) == 1 and unknown[0].startswith(f"{count_of(abs(after - before), 'problems')} {sentence}")


@pytest.mark.parametrize(
    "assignment", ["dedup.max_similarity=0.95", "dedup.max_similarity=null", "compose.checks=5", "rollouts.count=8"]
)
def test_other_changes_are_refused(stored, assignment):
    with pytest.raises(UserError, match=assignment.partition("=")[0]):
        tune(stored, assignment)
