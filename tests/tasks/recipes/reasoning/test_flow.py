"""The reasoning flow against a scripted server."""

import asyncio
import itertools
import re
from collections import Counter, defaultdict

import pytest

from jori.cli import exit_status
from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.recipes.reasoning import generate
from jori.tasks.training.data.plan import trainable_tables
from tests.helpers import photo, read_table
from tests.model_server import ModelServer, error, reply
from tests.pdf_runs import run_flow
from tests.reasoning_runs import (
    MODELS,
    RIGHT,
    WithScriptedLocalModels,
    chain,
    continuation,
    letters,
    purpose,
    run_reasoning,
    script,
    servers,
    write_photos,
    written,
)

FEW = "rollouts.count=4", "measures.images=0"


def run(tmp_path, *assignments, runner=None, **replies):
    source = tmp_path / "in/rows.jsonl"
    with ModelServer(script(**replies), MODELS) as server:
        source = source if source.exists() else write_photos(tmp_path / "in")
        return run_reasoning(source, tmp_path / "out", server, *FEW, *assignments, runner=runner), server


def reasons(result):
    return Counter(result.reasons.values())


def all_problems(output):
    return [*read_table(output, "problems"), *read_table(output, "solved_problems")]


def calls_for(server, wanted):
    return [call for call in server.calls if purpose(call) == wanted]


@pytest.mark.parametrize("annotated", [True, False])
def test_the_real_photos_go_through(shared, tmp_path, annotated):
    source, runner = shared / ("data/coco" if annotated else "data/coco/val2017"), WithScriptedLocalModels()
    with ModelServer(script(), MODELS) as server:
        result = run_reasoning(source, tmp_path, server, "rollouts.count=2", runner=runner)
    stages = {stage.name: stage for stage in result.manifest.stages}
    assert (
        stages["read"].entered == 20
        and stages["caption"].entered == (18 if annotated else 20)
        and len(result.kept) > 60
    )
    assert (runner.calls.count("detect"), len(calls_for(server, "caption"))) == ((0, 18) if annotated else (20, 20))
    problems = all_problems(tmp_path)
    assert len({row["object"]["tag"] for row in problems if row["object"]}) > (15 if annotated else 0)
    places = Counter(row["answer"] for row in problems)
    assert len(places) == 4 and max(places.values()) < 0.4 * len(problems)


def test_tables_hold_what_sft_dpo_and_grpo_need(tmp_path):
    result, _ = run(tmp_path)
    problems = {row["id"]: row for row in all_problems(tmp_path / "out")}
    assert sorted(problems) == ["p0#c1", "p0#c2", "p0#q1", "p0#q2", "p0#q3", "p0#q4"]
    assert sorted(problems[f"p0#q{number}"]["answer"] for number in range(1, 5)) == [*"ABCD"]
    for row in problems.values():
        assert row["options"]["ABCD".index(row["answer"])] == RIGHT and [m["role"] for m in row["messages"]] == ["user"]
        assert row["solve_rate"] in (0, 0.25, 0.5, 0.75, 1) and row["images"] == [f"{tmp_path}/in/photos/0.jpg"]
    assert [problems[id]["parts"] for id in ("p0#c1", "p0#c2")] == [["p0#q1", "p0#q2"], ["p0#q2", "p0#q3"]]
    assert problems["p0#c1"]["steps"] == ["Which is thing 1? that", "Which is thing 2? that"]

    assert len(result.kept) == 12 and {row["kind"] for row in result.kept} == {"corrected", "confirmed"}
    for row in result.kept:
        asked, answer = (message["content"] for message in row["messages"])
        assert asked == problems[row["problem"]]["messages"][0]["content"]
        assert answer == f"<think>\n{row['think']}\n</think>\n<answer>{row['answer']}</answer>"
        assert re.match(rf"{re.escape(row['short'])}\.\s+{re.escape(row['cue'])} I look closer", row["think"])
        assert (row["kind"] == "confirmed") == row["short"].endswith(row["answer"])


def test_show_gives_a_composed_problem_with_its_parts(tmp_path, capsys):
    run(tmp_path)
    assert exit_status(["show", str(tmp_path / "out"), "p0#c1"]) == 0
    assert 'parts: ["p0#q' in (shown := capsys.readouterr().out) and "photos/0.jpg" in shown


def test_in_every_pair_the_chosen_is_right_and_the_other_wrong_or_longer(tmp_path):
    write_photos(tmp_path / "in", 6)
    run(tmp_path, expansion=lambda call: continuation(letters(call)[call.body["seed"] % 3 == 0]))
    pairs = read_table(tmp_path / "out", "preferences")
    for pair in pairs:
        (chosen,), (other,) = ([message["content"] for message in pair[side]] for side in ("chosen", "rejected"))
        right = "ABCD".index(pair["answer"])
        assert read_choice(chosen, pair["options"]) == right
        if pair["kind"] == "compactness":
            assert read_choice(other, pair["options"]) == right and len(other) > 1.3 * len(chosen)
        else:
            assert read_choice(other, pair["options"]) not in (right, None)
    assert {pair["kind"] for pair in pairs} == {"correctness", "compactness"}
    assert len({(pair["problem"], pair["chosen"][0]["content"]) for pair in pairs}) == len(pairs)


def test_a_right_reply_that_is_hardly_longer_loses_no_pair(tmp_path):
    run(tmp_path, "traces.min_length_ratio=100")
    assert {pair["kind"] for pair in read_table(tmp_path / "out", "preferences")} == {"correctness"}


def test_who_sees_what(tmp_path):
    _, server = run(tmp_path)
    problems = all_problems(tmp_path / "out")
    students = {row["messages"][0]["content"].removeprefix("<image>\n") for row in problems}
    assert {call.text for call in calls_for(server, "rollout")} == students and "secret" not in "".join(students)
    assert all(len(call.urls) == 1 for call in calls_for(server, "rollout"))
    assert not any(call.urls for call in server.calls if call.model in ("pen", "sage"))
    assert all(call.text.count(RIGHT) == 1 for call in calls_for(server, "check"))
    for call in calls_for(server, "expansion"):
        *_, begun = call.body["messages"]
        assert begun["role"] == "assistant" and begun["content"].startswith("<think>\nI look at place")
        assert call.body["continue_final_message"] and not call.body["add_generation_prompt"] and "secret" in call.text
        assert "- cup: halfway up, left\n- laptop: halfway up, right" in call.text and "0." not in call.text
    assert not any(call.schema for call in server.calls if call.model in ("student", "sage"))


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        (lambda call: continuation(letters(call)[1]), "wrong"),
        (lambda call: " on reflection I would pick another.</think> <answer>a blue one</answer>", "wrong"),
        (
            lambda call: continuation(letters(call)[0], "The Description says that it is so, after all."),
            "mentions_caption",
        ),
        (
            lambda call: continuation(letters(call)[0], "The cup at [0.1, 0.2, 0.4, 0.7] is on the left."),
            "mentions_box",
        ),
        (lambda call: f" maybe ({letters(call)[0]}), but that is hard to say.</think> I give up.", "no_answer"),
        (lambda call: continuation(letters(call)[0], "yes."), "no_thinking"),
        (
            lambda call: continuation(letters(call)[0], f"I look again. So the answer is {letters(call)[1]}."),
            "contradicts",
        ),
        (lambda call: "<think>" + continuation(letters(call)[0]), "restarted"),
        (lambda call: reply(continuation(letters(call)[0]), "length"), "cut_off"),
    ],
)
def test_a_trace_that_must_not_be_learnt(tmp_path, said, reason):
    result, _ = run(tmp_path, "models.give_up_after=null", expansion=said)
    assert not result.kept and reasons(result) == {("traces", reason): 12}
    assert not any("Description" in str(pair) for pair in read_table(tmp_path / "out", "preferences"))


def test_the_solver_cannot_leak_what_it_never_saw(tmp_path):
    said = "<think>The pose described here, at [10, 20, 40, 70], fits.</think><answer>{}</answer>"
    result, _ = run(tmp_path, rollout=lambda call: said.format(letters(call)[0]))
    assert len(result.kept) == 6 and not result.rejected


def test_every_dropped_reply_is_counted(tmp_path):
    def rollout(call):
        right, wrong = letters(call)
        sound = f"<think>I look at the desk and see it plainly.</think><answer>{right}</answer>"
        said = (
            sound,
            sound,
            reply(sound, "length"),
            "A cat sits there",
            f"<answer>{right}</answer>",
            f"<think>I look at the desk. So the answer is {wrong}.</think><answer>{right}</answer>",
        )
        return said[next(numbers[call.text])]

    numbers = defaultdict(itertools.count)
    three = {"Questions": lambda call: {"questions": [written(call, number) for number in range(3)]}}
    result, _ = run(tmp_path, "rollouts.count=6", "compose.per_image=0", rollout=rollout, **three)
    dropped = {(one["purpose"], one["reason"]): one["count"] for one in result.signals[0]["dropped_replies"]}
    flaws = ("repeated", "cut_off", "no_answer", "no_thinking", "contradicts")
    assert dropped == {("rollout", flaw): 4 for flaw in flaws} | {("questions", "surplus"): 2}
    assert len(result.kept) == 4


def test_a_leak_in_other_words_is_found_by_the_writer_and_reaches_no_table(tmp_path):
    def judge(call):
        return {"quote": "my notes have it", "leaks": "my notes" in call.text}

    def leaking(call):
        return continuation(letters(call)[call.body["seed"] % 2], "But my notes have it as red, after all.")

    result, _ = run(tmp_path, expansion=leaking, Leak=judge)
    assert not result.kept and reasons(result) == {("traces", "mentions_caption"): 12}
    assert "my notes" not in str(read_table(tmp_path / "out", "preferences"))


def test_always_solved_problems_keep_their_traces_but_stay_out_of_grpo(tmp_path):
    said = "<think>I look at the desk and see it plainly.</think><answer>{}</answer>"
    result, _ = run(tmp_path, rollout=lambda call: said.format(letters(call)[0]))
    tables = result.manifest.tables
    assert (tables["problems"].rows, tables["solved_problems"].rows, len(result.kept)) == (0, 6, 6)
    assert trainable_tables("grpo", result.manifest.traits)[0] == "problems"


def test_what_is_solved_without_image_or_caption_goes_before_any_image_is_sent(tmp_path):
    result, server = run(tmp_path, blind=lambda call: f"<answer>{letters(call)[0]}</answer>")
    assert reasons(result) == {("blind", "solved_blind"): 4} and not any(call.urls for call in server.calls)
    assert not any("secret" in call.text for call in calls_for(server, "blind"))


def test_a_favourite_letter_solves_nothing_blind(tmp_path):
    result, _ = run(tmp_path, blind=lambda call: "<answer>A</answer>")
    assert not result.rejected and {row["blind_solve_rate"] for row in result.signals} == {None, 0, 1 / 3}


@pytest.mark.parametrize(
    "said",
    [lambda call: f"<answer>{letters(call)[1]}</answer>", lambda call: f"It may be {RIGHT}. <answer>unknown</answer>"],
)
def test_an_answer_that_the_image_does_not_bear_out_is_no_step_of_a_chain(tmp_path, said):
    result, server = run(tmp_path, verify=said)
    assert reasons(result) == {("verify", "not_in_image"): 4} and not calls_for(server, "Chains")
    assert all(call.model == "eye" and "secret" not in call.text for call in calls_for(server, "verify"))


def test_a_named_verifier_takes_the_captioners_place(tmp_path):
    _, server = run(tmp_path, "models.verifier.name=student")
    assert [call.model for call in calls_for(server, "verify")] == ["student"] * 6


@pytest.mark.parametrize(
    "change",
    [
        {"steps": [{"number": 1, "question": "Which?", "answer": "that"}]},
        {"steps": [{"number": 9, "question": "Which?", "answer": "that"}] * 2},
        {"answer": "red; two", "wrong_options": ["blue; one", "green; four", "pink; six"]},
        {"question": "What is it? And how many are there?"},
        {
            "question": "What is beside the red cup?",
            "steps": [{"number": number, "question": "Which?", "answer": "A red cup"} for number in (1, 2)],
        },
    ],
)
def test_joined_lookups_are_no_chain(tmp_path, change):
    result, _ = run(tmp_path, Chains=lambda call: {"problems": [chain(call) | change]})
    assert result.reasons == {"p0#c1": ("compose", "not_a_chain")}


def test_a_chain_with_a_shortcut_is_rejected_before_any_other_check(tmp_path):
    found = {"quickest_way": "Only one thing has a handle.", "has_shortcut": True}
    result, server = run(tmp_path, Shortcut=lambda call: found)
    assert reasons(result) == {("compose", "has_shortcut"): 2} and not calls_for(server, "check")
    assert not any("Which is thing" in call.text for call in calls_for(server, "Shortcut"))


def test_the_writer_may_decline(tmp_path):
    few = {"Questions": lambda call: {"questions": []} if call.text.count("- cup") == 2 else None}
    result, _ = run(tmp_path, Chains=lambda call: {"problems": []}, **few)
    assert result.reasons == {"p0#q3": ("questions", "declined"), "p0#c1": ("compose", "declined")}


def test_the_captioner_names_the_objects_for_an_open_vocabulary_detector(tmp_path):
    write_photos(tmp_path / "in", objects=None)
    result, server = run(tmp_path, "detector.name=google/owlvit-base-patch32")
    assert [one["tag"] for one in result.signals[0]["objects"]] == ["cup+street sign"]
    assert [len(call.urls) for call in calls_for(server, "Names")] == [1]


def test_many_short_captions_are_no_dense_one(tmp_path):
    write_photos(tmp_path / "in", caption=[f"A cup stands on a desk, as seen by annotator {n} of 9." for n in range(9)])
    result, _ = run(tmp_path)
    assert result.signals[0]["caption"].startswith("A secret caption")


@pytest.mark.parametrize(
    ("solver", "asked_for", "tags"),
    [
        ("Qwen/Qwen3-VL-8B-Instruct", "<thinking>", ("<thinking>", "</thinking>")),
        ("student", "<think>", ("<tool_call>", "</tool_call>")),
        ("student", "<think>", ("<tool_call>", "<tool_call>")),
    ],
)
def test_a_solver_that_cannot_write_think_leaves_no_other_tag_in_the_tables(tmp_path, solver, asked_for, tags):
    def rollout(call):
        choice = letters(call)[call.body["seed"] % 2]
        return f"{tags[0]}\nI look at place {call.body['seed']} on the desk.\n{tags[1]}\n<answer>{choice}</answer>"

    result, server = run(tmp_path, f"models.solver.replies_of={solver}", rollout=rollout)
    assert all(f"between {asked_for} and" in call.text for call in calls_for(server, "rollout"))
    rows = [*result.kept, *read_table(tmp_path / "out", "preferences")]
    assert len(rows) > len(result.kept) > 0 and "tool_call" not in str(rows) and "thinking>" not in str(rows)
    assert all(row["messages"][1]["content"].startswith("<think>\nI look at") for row in result.kept)


def test_thinking_is_kept_whole_wherever_the_answer_tags_stand(tmp_path):
    words = "I am to put the letter between <answer> and </answer>. Looking closer, I change my mind."
    after = "<answer>{}</answer> Since the cup stands to the left of it."
    result, _ = run(
        tmp_path,
        rollout=lambda call: after.format(letters(call)[1]),
        expansion=lambda call: continuation(letters(call)[0], words),
    )
    assert len(result.kept) == 6
    assert all(row["think"].startswith("Since the cup") and row["think"].endswith("my mind.") for row in result.kept)


def test_thinking_that_the_server_sets_apart_is_put_back(tmp_path):
    def parsed(call):
        response = reply(f"<answer>{letters(call)[0]}</answer>")
        response.text = response.text.replace(
            '"role"', '"reasoning": "looking closer, I see the matter plainly", "role"'
        )
        return response

    result, _ = run(tmp_path, rollout=parsed, expansion=parsed)
    assert len(result.kept) == 6 and all(row["think"].count("looking closer") == 2 for row in result.kept)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"question": "What is at [0.1, 0.2, 0.4, 0.7]?"}, ("questions", "mentions_box")),
        ({"question": "What does the caption call it?"}, ("questions", "mentions_caption")),
        ({"wrong_options": ["The right one.", "b", "c"]}, ("questions", "bad_options")),
        ({"question": "Its colour? A) red B) blue"}, ("questions", "bad_options")),
        ({"wrong_options": ["Both (A) and (B)", "b", "c"]}, ("questions", "bad_options")),
        ({"wrong_options": ["None of the above", "b", "c"]}, ("questions", "bad_options")),
        ({"answer": "red cup", "wrong_options": ["red jug", "blue cup", "fork"]}, ("questions", "unbalanced_options")),
        ({"answer": "fork", "wrong_options": ["red jug", "blue cup", "red cup"]}, ("questions", "unbalanced_options")),
    ],
)
def test_a_bad_question_costs_no_rollout(tmp_path, change, verdict):
    result, server = run(tmp_path, Questions=lambda call: {"questions": [written(call) | change]})
    assert reasons(result) == {verdict: 2} and not calls_for(server, "rollout")


def test_near_duplicates_name_the_question_that_stays(tmp_path):
    same = {"question": "What colour is that thing?"}
    result, _ = run(tmp_path, Questions=lambda call: {"questions": [written(call) | same, written(call, 1)]})
    assert [(row["id"], row["duplicate_of"]) for row in result.rejected] == [("p0#q3", "p0#q1")]


def test_a_composed_problem_must_be_solved_alike_from_the_caption(tmp_path):
    result, server = run(tmp_path, check=lambda call: ["I cannot tell.", letters(call)[1]][call.body["seed"] % 2])
    assert result.reasons == dict.fromkeys(("p0#c1", "p0#c2"), ("compose", "inconsistent"))
    assert len(calls_for(server, "check")) == 6 and len(calls_for(server, "rollout")) == 16


def test_rollouts_without_an_answer_are_no_guess(tmp_path):
    result, _ = run(tmp_path, rollout=lambda call: "A cat sits there")
    assert reasons(result) == {("rollouts", "no_answer"): 6}


def test_easy_problems_can_be_dropped(tmp_path):
    result, _ = run(
        tmp_path, "rollouts.max_solve_rate=0.9", rollout=lambda call: f"<answer>{letters(call)[0]}</answer>"
    )
    assert reasons(result) == {("rollouts", "too_easy"): 6}


def test_bad_images_are_rejected_with_their_reason(tmp_path):
    source = write_photos(tmp_path / "in", 4)
    (tmp_path / "in/photos/1.jpg").write_bytes(photo(200, 200)[:4000])
    (tmp_path / "in/photos/2.jpg").unlink()
    source.write_text(source.read_text() + '{"id": "bare", "image": "photos/3.jpg", "objects": []}\n{"id": \n')
    result, server = run(tmp_path)
    assert {id: verdict for id, verdict in result.reasons.items() if id != "p1"} == {
        "p2": ("image", "missing"),
        "bare": ("objects", "no_objects"),
        "rows.jsonl:6": ("read", "invalid_json"),
    }
    assert result.reasons["p1"][0] == "image" and not calls_for(server, "caption")


def test_what_is_missing_is_made_once(tmp_path):
    write_photos(tmp_path / "in", caption="A cup.", objects=None)
    runner = WithScriptedLocalModels()
    result, server = run(tmp_path, runner=runner)
    assert [one["tag"] for one in result.signals[0]["objects"]] == ["cup"] and "secret" in result.signals[0]["caption"]
    assert len(calls_for(server, "caption")) == runner.calls.count("detect") == 1
    runner.calls.clear()
    _, server = run(tmp_path, "rollouts.count=5", runner=runner)
    assert not runner.calls and len(calls_for(server, "rollout")) == 4 and not calls_for(server, "caption")


def test_a_captioner_is_asked_for_only_if_needed(tmp_path):
    with ModelServer(script(), MODELS) as server:
        roles = [f"models.{role}.url={server.url}" for role in ("writer", "solver", "thinker")] + servers(server)[2:]
        source = write_photos(tmp_path / "in")
        assert run_flow("reasoning", source, tmp_path / "out", *roles, runner=WithScriptedLocalModels()).kept
        with pytest.raises(UserError, match="No model is set for the captioner"):
            write_photos(tmp_path / "in", caption=None)
            run_flow("reasoning", source, tmp_path / "out", *roles, runner=WithScriptedLocalModels())


def test_korean_captions_get_korean_problems(tmp_path):
    write_photos(tmp_path / "in", caption="나무 책상 위에 빨간 컵과 회색 노트북이 놓여 있다. " * 12)
    result, _ = run(tmp_path)
    assert all("풀이 과정" in row["messages"][0]["content"] and re.search("[가-힣]", row["cue"]) for row in result.kept)


def test_the_measures_are_taken_on_a_sample(tmp_path):
    write_photos(tmp_path / "in", 16)
    plain = {"questions": [{"question": "What is this here?", "answer": "x", "wrong_options": [*"abc"]}] * 2}
    result, _ = run(tmp_path, "measures.images=8", Questions=lambda call: None if "<objects>" in call.text else plain)
    measured = [row for row in result.signals if row["grounded_spread"]]
    assert 2 < len(measured) < 14
    assert {(row["grounded_spread"]["repeats"], row["caption_spread"]["repeats"]) for row in measured} == {(0, 0.75)}
    labelled = [row for row in result.signals if row["long_behaviours"]]
    assert len(labelled) == 2 * len(measured)
    assert all(row["long_behaviours"]["subgoals"] > row["short_behaviours"]["subgoals"] for row in labelled)


def _new_turn(call):
    return reply("seven, eight", tokens=(len(call.text) + 5 * len(call.body["messages"]), 10))


@pytest.mark.parametrize(
    "said", [lambda call: error(400, "Unknown parameter: continue_final_message"), lambda call: "<think>Hm", _new_turn]
)
def test_a_server_that_cannot_continue_a_turn_is_named(tmp_path, said):
    with pytest.raises(RunError, match=r"thinker's server at \S+ cannot continue a turn"):
        run(tmp_path, counting=said)
    assert len(run(tmp_path, counting=lambda call: " umpteen")[0].kept) == 12


def test_reruns_pay_only_for_what_is_new(tmp_path, folder):
    source = write_photos(tmp_path / "in", 3)
    with ModelServer(script(), MODELS) as server:
        first = run_reasoning(source, folder, server)
        assert run_reasoning(source, folder, server).manifest.work.model_calls == 0
        write_photos(tmp_path / "in", 4)
        second = run_reasoning(source, folder, server)
        asked = [call.digest for call in server.calls if purpose(call) != "counting"]
        assert len(asked) == len(set(asked)) == sum(one.calls for one in second.manifest.usage)
        assert second.kept[: len(first.kept)] == first.kept
        assert second[1:] == run_reasoning(source, tmp_path / "fresh", server, "shard_mb=0.001")[1:]
    assert not storage.list_files(f"{folder}/cache/scratch")


def test_an_outage_repeats_no_answered_call(tmp_path):
    source, usual = write_photos(tmp_path / "in", 3), script()
    with ModelServer(lambda call: usual(call) if len(server.calls) <= 100 else error(503), MODELS) as server:
        with pytest.raises(RunError, match="has not answered"):
            run_reasoning(source, tmp_path / "out", server, "models.patience=0.5")
        answered = {call.digest for call in server.calls[:100] if purpose(call) != "counting"}
        server.script, server.calls = usual, []
        result = run_reasoning(source, tmp_path / "out", server)
    assert not result.rejected and not answered & {call.digest for call in server.calls}


def test_the_servers_are_filled_from_several_batches_at_once(tmp_path, monkeypatch):
    """Each batch starts with one request, and the server answers only once it holds six."""

    async def when_full(call):
        async with asyncio.timeout(20):
            while server.most_in_flight < 6:
                await asyncio.sleep(0.01)
        return script()(call)

    monkeypatch.setattr(generate, "_IMAGES_PER_BATCH", 1)
    source, settings = write_photos(tmp_path / "in", 8), (*FEW, "objects.per_image=1", "models.concurrency=6")
    with ModelServer(when_full, MODELS) as server:
        result = run_reasoning(source, tmp_path / "out", server, *settings)
    assert not result.rejected and len(result.manifest.tables["kept"].files) == 8 and server.most_in_flight == 6


def test_a_trial_estimates_the_whole(tmp_path):
    write_photos(tmp_path / "in", 6)
    trial, _ = run(tmp_path, "limit=2")
    full, _ = run(tmp_path)
    assert trial.manifest.stages[0].entered == 2 and trial.manifest.estimate.usage == full.manifest.usage


def test_a_refused_request_is_no_failure_to_solve(tmp_path):
    def sometimes_refused(call):
        return error(413) if call.body["seed"] % 3 == 1 else f"It is plain to see. <answer>{letters(call)[0]}</answer>"

    def unless_a_control(call):
        return sometimes_refused(call) if RIGHT in call.text else "Hi"

    run(tmp_path, rollout=unless_a_control, check=unless_a_control)
    problems = all_problems(tmp_path / "out")
    assert {row["solve_rate"] for row in problems} == {1}
    assert {row["agreement"] for row in problems} == {None, 1}
