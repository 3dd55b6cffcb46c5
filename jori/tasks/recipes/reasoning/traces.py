"""The solver's short chains of thought, and the long ones that the thinker makes of them."""

import re

from pydantic import BaseModel, Field

from jori.infra.concurrency import together
from jori.infra.models.requests import Picture
from jori.infra.models.service import BadReply
from jori.infra.runner import by_turns
from jori.tasks.data.prompts import Prompts, fill, fill_one_of, named
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.reasoning.context import LETTERS, Behaviours, ImageContext, Problem, Thought, Trace, with_places
from jori.tasks.recipes.reasoning.leaks import leak_in

_TAG = re.compile(r"</?(?:think|answer)>", re.IGNORECASE)
# Qwen3-VL-Instruct never learnt the token <think>, and writes <tool_call> in its place. It can write <thinking>.
_LACKS_THINK_TOKEN = re.compile(r"qwen3[-_]?vl.*instruct", re.IGNORECASE)
_OTHER_THINK_TAG = re.compile(r"<(/?)(?:thinking|tool_call)>", re.IGNORECASE)
_END_OF_THINKING = re.compile(r"</think>", re.IGNORECASE)
_ANSWER = re.compile(r"<answer>[^<]{0,500}(?:</answer>)?", re.IGNORECASE)
_FLAW_DETAILS = {
    "restarted": "The thinker began a new turn instead of continuing.",
    "no_answer": "It ends in no option.",
    "no_thinking": "It answers without thinking.",
    "contradicts": "Its thinking ends in another option than its answer.",
    "wrong": "It ends in a wrong answer.",
    "mentions_caption": "It speaks of a caption that the student will not see.",
    "mentions_box": "It speaks of a box that the student will not see.",
}
_MIN_CHARS, _ENDING_CHARS = 20, 200
_MEASURED_TRACES_PER_IMAGE = 2


class Leak(BaseModel):
    quote: str
    leaks: bool


class Counted(BaseModel):
    subgoals: int = Field(ge=0, le=1000)
    verification: int = Field(ge=0, le=1000)
    backtracking: int = Field(ge=0, le=1000)


def student_prompt(prompts: Prompts, language: str, problem: Problem) -> str:
    return fill(prompts, "solve", language, problem=problem.text)


def _solver_prompt(context: ImageContext, problem: Problem) -> str:
    prompts, solver = named(context.recipe.prompts, "solve"), context.recipe.models["solver"]
    if _LACKS_THINK_TOKEN.search(solver.replies_of or solver.name or ""):
        prompts = {name: re.sub("(</?think)>", r"\1ing>", text) for name, text in prompts.items()}
    return student_prompt(prompts, context.result.language, problem)


def as_reply(thought: Thought) -> str:
    return f"<think>\n{thought.think}\n</think>\n<answer>{LETTERS[thought.choice or 0]}</answer>"


def _split_reply(reply: str, problem: Problem) -> tuple[str, int | None]:
    """Its thinking, and the option that it ends in. A letter that it only weighs while thinking is no answer."""
    reply = _OTHER_THINK_TAG.sub(r"<\1think>", nfc(reply))
    ends = list(_END_OF_THINKING.finditer(reply)) or list(_ANSWER.finditer(reply))
    thinking, rest = (reply[: ends[-1].start()], reply[ends[-1].start() :]) if ends else (reply, reply)
    if not _TAG.sub("", thinking).strip():  # it explains itself after its answer, if at all
        thinking = _ANSWER.sub("", rest)
    return _TAG.sub("", thinking).rstrip(), read_choice(_END_OF_THINKING.sub("", rest), problem.options)


def _flaw(think: str, choice: int | None) -> str | None:
    """What keeps thinking from being learnt, as the chosen side of a pair or as the other."""
    # Only a verdict by letter counts, since thinking names the options' texts to rule them out.
    concluded = read_choice(think[-_ENDING_CHARS:], ["\0" * (index + 1) for index in range(len(LETTERS))])
    flaws = [
        choice is None and "no_answer",
        len(think.strip()) < _MIN_CHARS and "no_thinking",
        concluded not in (None, choice) and "contradicts",
    ]
    return next((flaw for flaw in flaws if flaw), None)


async def roll_out(context: ImageContext, problem: Problem) -> None:
    """The solver gets what the student will. No rollout or trace is tried again, which would favour short ones."""
    settings = context.settings.rollouts
    parts: list[str | Picture] = [context.picture, _solver_prompt(context, problem)]
    request = context.request("rollout", parts, settings.max_tokens, settings.temperature)._replace(
        with_thinking=True, attempts=1
    )

    async def roll(sample: int) -> Thought | None:
        """None if the server refused it, which is no failure to solve the problem."""
        try:
            reply = await context.client.ask(context.result.bill, "solver", request._replace(sample=sample), str)
            think, choice = _split_reply(reply, problem)
            if choice is None:
                context.count_dropped("rollout", "no_answer")
            return Thought(think=think.strip(), choice=choice)
        except BadReply as bad:
            context.count_dropped("rollout", bad.reason)
            return None if bad.is_the_servers else Thought(think="", choice=None)

    thoughts = [thought for thought in await together(map(roll, range(settings.count))) if thought is not None]
    answered = [thought for thought in thoughts if thought.choice is not None]
    if not answered:
        problem.verdict = Verdict(stage="rollouts", reason="no_answer", detail="No rollout ends in an option.")
        return
    problem.solve_rate = sum(thought.choice == problem.right for thought in answered) / len(thoughts)
    context.apply_thresholds(problem)
    if problem.verdict:
        return
    # The solver sees neither the caption nor the boxes, so whatever it says is no leak.
    flaws = [_flaw(thought.think, thought.choice) for thought in answered]
    distinct = {thought.think: thought for thought, flaw in zip(answered, flaws, strict=True) if not flaw}
    problem.thoughts = list(distinct.values())
    for flaw in filter(None, flaws):
        context.count_dropped("rollout", flaw)
    context.count_dropped("rollout", "repeated", flaws.count(None) - len(distinct))
    if not problem.thoughts:
        detail = f"No rollout can be continued. The first: {_FLAW_DETAILS[str(flaws[0])]}"
        verdict = Verdict(stage="traces", reason="no_short_chain", detail=detail)
        problem.traces = [Trace(short=answered[0], cue="", verdict=verdict)]


async def expand(context: ImageContext, problem: Problem) -> None:
    """Wrong chains come first: putting one right is what teaches backtracking."""
    shorts = by_turns([problem.thoughts_that_end(right=False), problem.thoughts_that_end(right=True)])
    chosen = shorts[: context.settings.traces.per_problem]
    problem.traces += await together(_continue_chain(context, problem, short) for short in chosen)


async def _continue_chain(context: ImageContext, problem: Problem, short: Thought) -> Trace:
    settings, rng = context.settings.traces, context.rng("cue", short.think)
    trace = Trace(
        short=short,
        cue=fill_one_of(context.recipe.prompts, "cues", context.result.language, rng.getrandbits(32)).strip(),
    )
    opening = short.think + "." * short.think[-1].isalnum() + rng.choice([" ", "\n\n"]) + trace.cue
    places = with_places(context.result.objects, context.result.language)
    prompt = context.prompt("think", problem=problem.text, objects=places)
    request = context.request("expansion", [prompt], settings.max_tokens, settings.temperature)
    try:
        request = request._replace(prefill=f"<think>\n{opening}", with_thinking=True, attempts=1)
        reply = await context.client.ask(context.result.bill, "thinker", request, str)
    except BadReply as bad:
        trace.verdict = Verdict(stage="traces", reason=bad.reason, detail=bad.detail)
        return trace
    added, choice = _split_reply(reply, problem)
    # Some servers trim the space that the continuation starts with.
    trace.long = Thought(think=opening + " " * added[:1].isalnum() + added, choice=choice)
    restarted = "restarted" if reply.lstrip().lower().startswith("<think>") else None
    leak = leak_in(added, problem.text)
    if flaw := restarted or leak or _flaw(added, choice) or ("wrong" if choice != problem.right else None):
        trace.verdict = Verdict(stage="traces", reason=flaw, detail=_FLAW_DETAILS[flaw])
    # A wrong trace is judged too, since it may become the losing side of a pair.
    if settings.judge_leaks and flaw in (None, "wrong"):
        trace.verdict = await _judge_leak(context, problem, added) or trace.verdict
    return trace


async def _judge_leak(context: ImageContext, problem: Problem, added: str) -> Verdict | None:
    prompt = context.prompt("leak", problem=problem.text, trace=added.strip())
    try:
        judged = await context.write("leak", prompt, Leak, 0)
    except BadReply as bad:
        return Verdict(stage="traces", reason=bad.reason, detail=f"It could not be checked for leaks. {bad.detail}")
    if not judged.leaks:
        return None
    return Verdict(stage="traces", reason="mentions_caption", detail=f"The writer found a leak: {judged.quote[:200]}")


async def measure_behaviours(context: ImageContext) -> None:
    async def count(thought: Thought) -> Behaviours:
        counted = await context.write("measure", context.prompt("behaviours", trace=thought.think), Counted, 0)
        return Behaviours(**counted.model_dump())

    async def label(trace: Trace) -> None:
        try:
            before, after = await count(trace.short), await count(trace.long or trace.short)
            trace.short_behaviours, trace.long_behaviours = before, after
        except BadReply as bad:
            context.count_dropped("measure", bad.reason)

    kept = [trace for problem in context.result.problems for trace in problem.traces if not trace.verdict]
    await together(map(label, context.rng("behaviours").sample(kept, min(len(kept), _MEASURED_TRACES_PER_IMAGE))))
