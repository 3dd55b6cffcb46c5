import functools
import random

import numpy as np
import pyarrow as pa
import pytest

from jori.infra.errors import UserError
from jori.infra.storage import File
from jori.schemas.train import Rewards
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.data.coordinates.profiles import GUI_PROMPTS
from jori.tasks.data.prompts import default_prompts
from jori.tasks.data.questions.question import Choices
from jori.tasks.data.questions.wording import _REFUSALS
from jori.tasks.evaluation import answers, scoring
from jori.tasks.evaluation.answers import document_score
from jori.tasks.evaluation.compare import estimate
from jori.tasks.evaluation.items import Item, Shown, Target
from jori.tasks.evaluation.pointing import Pointer, read_reply
from jori.tasks.evaluation.scoring import REPLIES, Answered, listed, reply_row
from jori.tasks.evaluation.short_answers import SCORERS
from jori.tasks.training.rewards import Problem, judge

SCREEN = Shown(File("s.png", 1, "", 0), "hash", 1920, 1080)


@pytest.mark.parametrize(
    ("answer", "references", "anls", "exact"),
    [
        ("hello", ["hallo"], 0.8, 0),
        ("ab", ["ac"], 0.5, 0),
        ("abc", ["axy"], 0, 0),
        (" Seoul", ["busan", "seoul"], 1, 1),
        ("Seoul.", ["seoul"], 5 / 6, 0),
        ("new  york", ["New York"], 1, 0),
        ("\u1109\u1165\u110b\u116e\u11af", ["서울"], 1, 1),
    ],
)
def test_anls_and_exact_match(answer, references, anls, exact):
    assert (answers.anls(answer, references), answers.exact_match(answer, references)) == (pytest.approx(anls), exact)


def test_edit_distance_is_levenshteins():
    @functools.cache
    def by_definition(one, other):
        if not one or not other:
            return len(one + other)
        changed = by_definition(one[1:], other[1:]) + (one[0] != other[0])
        return min(changed, by_definition(one[1:], other) + 1, by_definition(one, other[1:]) + 1)

    rng = random.Random(0)
    for _ in range(300):
        pair = ["".join(rng.choices("ab가", k=rng.randrange(9))) for _ in range(2)]
        assert answers.edit_distance(*pair) == by_definition(*pair)


@pytest.mark.parametrize(
    ("answer", "reference", "format", "score"),
    [
        ("7.0", "7", "Int", 1),
        ("7.9", "7", "Int", 1),
        ("seven", "7", "Int", 0),
        ("inf", "7", "Int", 0),
        ("100.9", "100", "Float", 1),
        ("101.2", "100", "Float", 0),
        ("0.183", "18.3%", "Float", 1),
        ("$1830", "18.3", "Float", 1),
        ("0.12", "0.124", "Float", 1),
        ("ab", "ac", "Str", 0),
        ("'Hallo' (German)", "hello", "Str", 0.8),
        ("2021-03-05", "2021-03-04", "Str", 0),
        ("https://a.org/y", "https://a.org/x", "Str", 0),
        ("kim@b.org", "kim@a.org", "Str", 0),
        ("Page 13", "Page 12", "Str", 0),
        ("Not answerable", "Not answerable", "None", 1),
        ('["world", "hallo"]', "['hello', 'world']", "List", 0.8),
        ("['hello']", "['hello', 'world']", "List", 0),
        ("[1001, 23]", "['23', '1000']", "List", 0),
        ("[23, 1000]", "['1000', '23']", "List", 1),
        ("hello", "['hello']", "List", 1),
        ("[len('ab')]", "[2]", "List", 0),
    ],
)
def test_mmlongbench_doc_score(answer, reference, format, score):
    assert document_score(answer, reference, format) == pytest.approx(score)


@pytest.mark.parametrize(
    ("answer", "reference", "question", "exact", "f1"),
    [
        ("The Three.", "3", "?", 1, 1),
        ("12 percent", "12%", "?", 1, 1),
        ("Yes, it does", "yes", "?", 1, 1),
        ("5 stores", "5", "In 2010, how many stores opened?", 1, 1),
        ("red red car", "red bus", "?", 0, 0.4),
        ("the", "a", "?", 0, 0),
    ],
)
def test_slidevqa_scores(answer, reference, question, exact, f1):
    assert answers.slide_scores(answer, reference, question) == {"exact_match": exact, "f1": pytest.approx(f1)}


@pytest.mark.parametrize(
    ("answer", "references", "right"),
    [
        ("So the total is $1,200.004.", ["1200"], True),
        ("With 12 apples, the answer is 13", ["12"], False),
        ("It is Tampa, Florida", ["Miami", "Tampa"], True),
        ("banana", ["A"], False),
        ("a", ["A"], True),
        ("Point A shows it.", ["A"], True),
        ("It is a cat", ["A"], False),
        ("It is a category", ["cat"], False),
        ("It is not Tampa", ["Tampa"], False),
        ("It is 12 or 13", ["12"], False),
        ("It is 1/12", ["12"], False),
        ("It is 12kg", ["12"], True),
        (r"It is \( \text{MgS} \)", ["$MgS$"], True),
    ],
)
def test_mmmu_open_questions(answer, references, right):
    assert answers.open_match(answer, references) is right


@pytest.mark.parametrize(
    ("reply", "read"),
    [("Not (A) but (C).", "C"), ("B입니다", "B"), ("(A)? <answer>B</answer>", "B"), ("A cat sits there", None)],
)
def test_option_letters(reply, read):
    item = Item("choice", "?", "?", [], choices=Choices(["red", "green", "blue"], 2, ()))
    row = reply_row(None, {}, item, Answered(reply))
    assert (row["read"], row["parsed"], row["score"]) == (read, bool(read), read == "C")


def test_every_refusal_that_twins_teach_is_read_as_one():
    taught = [text.format(name="image 2", count="2") for texts in _REFUSALS.values() for text in texts]
    assert [text for text in taught if not answers.is_refusal(text)] == []
    assert not any(map(answers.is_refusal, ["The dog is sleeping.", "No, it can't fly.", "의자가 없습니다."]))


@pytest.mark.parametrize(
    ("reference", "reply", "right"),
    [
        ("red", "The cup is **red**.", True),
        ("No.", "No, it isn't.", True),
        ("2", "Image 3 has 2 cats.", True),
        ("The wheel is missing.", "I think the wheel is missing.", True),
        ("A cat, a dog", "A cat; a dog", True),
        ("red", "It is not red.", False),
        ("red", "Red or blue", False),
        ("Yes", "Yes and no.", False),
        ("No", "There is no doubt that it is.", False),
        ("2", "Image 2 has 3 cats.", False),
        ("5", "-5", False),
        ("5", "2.5", False),
        (None, "I can't answer this.", True),
        (None, "The wheel is missing.", False),
        (None, "None of the dogs is red.", False),
        (None, "I can't tell, but it is probably a cat.", False),
    ],
)
def test_a_free_answer_to_a_twin(reference, reply, right):
    item = Item("twin", "?", "?", [], [reference or "Please attach it."], answerable=bool(reference))
    assert reply_row(None, {}, item, Answered(reply))["score"] == right


@pytest.mark.parametrize(
    "reply",
    [
        *[r"\( 42 \)", "$42$", "**42**", "`42`", "```text\n42\n```", r"\[\boxed{\text{42}}\]", "__42__", "<b>42</b>"],
        *[r"Answer: \( 42 \)", "6 times 7.\n\n**Answer:** 42", "Hm.\n**Final answer: 42**", "<answer>**42**</answer>"],
        "<|begin_of_box|>42<|end_of_box|>",
    ],
)
def test_markup_around_a_short_answer_costs_nothing(reply):
    assert answers.final_answer(reply) == "42"
    verdicts = [judge(Problem([], answer), reply, Convention("0-1"), Rewards()).right for answer in ("42", "4")]
    assert verdicts == [True, False]


def test_the_reward_reads_latex_and_leaves_what_is_no_markup():
    assert judge(Problem([], "B", ["x", "y"]), r"Answer: \( B \)", Convention("0-1"), Rewards()).right
    assert answers.final_answer(r"So \boxed{\frac{\sqrt{2}}{2}}.") == r"\frac{\sqrt{2}}{2}"
    for text in ("$5 and $6", "2*3*4", "a_b_c", "**a** or **b**"):
        assert answers.final_answer(text) == text


def test_no_score_is_nan():
    with pytest.raises(UserError, match="NaN"):
        only([replies([{"loss": (float("nan"), 1)}])])
    assert only([replies([{"f1": (0, 0)}])])["value"] == 0


def test_a_rectangle_scores_alike_as_a_box_and_as_a_polygon():
    rng = random.Random(0)
    for _ in range(300):
        (left, right), (top, bottom) = (sorted(rng.random() for _ in range(2)) for _ in range(2))
        point, outline = [rng.random(), rng.random()], [left, top, right, top, right, bottom, left, bottom]
        box = Target("box", [left, top, right, bottom], None)
        assert scoring.hits(point, box) == scoring.hits(point, Target("polygon", outline, None))
    notched = Target("polygon", [0, 0, 10, 0, 10, 10, 5, 2, 0, 10], None)
    assert [scoring.hits(point, notched) for point in ([5, 1], [5, 5], [9, 5])] == [True, False, True]


@pytest.mark.parametrize(
    ("pointer", "reply", "place"),
    [
        (Pointer(Convention("0-1")), "<point>0.5, 0.25</point>", [0.5, 0.25]),
        (Pointer(Convention("qwen3-vl")), r"\[ \left(500,\ 250\right) \]", [0.5, 0.25]),
        (Pointer(Convention("0-1")), "There is no such element on this screen.", [-1, -1]),
        (Pointer(Convention("qwen2.5-vl"), "gta1"), "(966,273)", [0.5, 0.25]),
        (Pointer(Convention("qwen2.5-vl"), "ui-venus"), "[0,0,1932,546]", [0.5, 0.25]),
        (Pointer(Convention("qwen3-vl"), "qwen3-vl"), "```json\n[]\n```", [-1, -1]),
        (Pointer(Convention("qwen3-vl"), "qwen3-vl"), "", None),
    ],
)
def test_places_are_read_in_the_models_frame(pointer, reply, place):
    assert read_reply(pointer, default_prompts(GUI_PROMPTS), SCREEN, reply, "point") == place


def test_any_reply_gives_scores_from_0_to_1():
    rng, choices = random.Random(0), Choices(["x", "y"], 0, ())
    pieces = [*"[](),.-'\"%\n A1", "9" * 400, "1e999", "nan", "<answer>", "</think>", "\0", "[1, 2]", "[9,9,1,1]"]
    items = [Item(kind, "which", "", [], ["1"], answerable=True) for kind in ("short", "slides", "open", "twin")]
    items += [Item("document", "?", "", [], ["1"], answer_format=one) for one in ("Int", "Float", "Str", "List")]
    items += [
        Item(kind, "?", "", [], target=Target("box", [0, 0, 9, 9], None), shown=[SCREEN]) for kind in ("point", "box")
    ]
    for _ in range(200):
        reply = "".join(rng.choices(pieces, k=rng.randrange(6)))
        for item in (*items, Item("choice", "?", "?", [], choices=choices)):
            row = reply_row(Pointer(Convention("qwen3-vl")), {}, item, Answered(reply))
            assert all(0 <= term["sum"] <= term["weight"] for term in row["scores"]), (item.kind, reply)
            assert row["parsed"] or not row["score"]


def replies(terms, together=1):
    rows = [
        {"benchmark": "b", "id": str(n), "subject": str(n // together), "groups": [], "scores": listed(own)}
        for n, own in enumerate(terms)
    ]
    return pa.Table.from_pylist(rows, REPLIES)


def accuracies(values, together=1):
    return replies([{"accuracy": (value, 1)} for value in values], together)


def only(runs, against=()):
    (row,) = estimate(runs, against, 0)
    return row


def test_mmlongbench_doc_f1():
    cases = [("1", "1"), ("1", "2"), ("1", "not answerable."), ("Not answerable", "1"), ("Not answerable", "2")]
    rows = [
        reply_row(None, {}, Item("document", "?", "", [], [reference], answer_format="Str", id=str(n)), Answered(reply))
        for n, (reference, reply) in enumerate(cases)
    ]
    rows[1]["scores"][1]["sum"] = 2 * 0.5  # the definition's example has a score of one half, which no string gets
    found = {row["metric"]: row["value"] for row in estimate([pa.Table.from_pylist(rows, REPLIES)], [], 0)}
    assert found["f1"] == pytest.approx(3 / 7)


def test_intervals_match_the_binomial_and_widen_for_items_that_go_together():
    values = np.repeat(np.arange(100) % 2, 4)
    apart, together = only([accuracies(values)]), only([accuracies(values, 4)])
    assert (apart["low"], apart["high"]) == pytest.approx((0.451, 0.549), abs=0.006)
    assert (together["low"], together["high"]) == pytest.approx((0.402, 0.598), abs=0.012)


def test_a_small_set_that_is_all_right_or_all_wrong_gets_wilsons_interval():
    right, wrong = only([accuracies([1] * 10)]), only([accuracies([0] * 10)], [accuracies([0] * 10)])
    assert (right["low"], right["high"], wrong["low"], wrong["high"]) == pytest.approx((0.7225, 1, 0, 0.2775), abs=1e-3)
    assert wrong["difference_low"] < 0 < wrong["difference_high"]


def test_differences_are_paired_on_items_and_count_the_spread_of_seeds():
    before = np.arange(1000) % 2
    after = np.maximum(before, np.arange(1000) < 40)
    paired = only([accuracies(after)], [accuracies(before)])
    assert (paired["difference"], paired["spread"]) == (pytest.approx(0.02), None)
    assert paired["difference_low"] > 0
    assert paired["low"] < 0.5  # so it takes the pairing to see the gain
    seeds = only([accuracies(after), accuracies(before * (np.arange(1000) > 200))], [accuracies(before)])
    assert seeds["spread"] == pytest.approx(np.std([0.52, 0.4], ddof=1))
    assert seeds["difference_low"] < -0.09 < 0 < seeds["difference_high"]
    with pytest.raises(UserError, match="same items"):
        only([accuracies(after)], [accuracies(before[1:])])


def test_loss_is_a_mean_over_tokens():
    assert only([replies([{"loss": (2, 1)}, {"loss": (36, 9)}])])["value"] == pytest.approx(3.8)
    assert only([replies([{"loss": (2, 1)}])])["low"] is None


@pytest.mark.parametrize(
    ("reply", "answer"),
    [("<think>3</think> So \\boxed{42}.", "42"), ("<answer>1</answer><answer>2</answer>", ""), (" Seoul\n", "Seoul")],
)
def test_a_short_answer_is_read_as_it_is_rewarded(reply, answer):
    assert answers.final_answer(reply) == answer


@pytest.mark.parametrize(("said", "answer", "score"), [("Cat.", "cat", 1), ("3.5.", "3.5", 1), ("35", "3.5", 0)])
def test_in_ones_own_benchmark_a_final_full_stop_does_not_count(said, answer, score):
    scores = {metric: scorer(said, [answer]) for metric, scorer in SCORERS["phrase"].items()}
    assert scores["exact_match"] == scores["relaxed_accuracy"] == (scores["anls"] == 1) == score
    assert not SCORERS["chartqa"]["relaxed_accuracy"]("Cat.", ["cat"])  # as its official scorer has it
