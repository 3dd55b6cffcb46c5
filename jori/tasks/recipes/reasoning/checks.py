"""Has a problem solved afresh, without its answer: with nothing to go by, from the caption, and from the image."""

from collections.abc import Sequence

from jori.infra.concurrency import together
from jori.infra.models.requests import Picture
from jori.infra.models.service import BadReply
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.reasoning.context import WRITING_TEMPERATURE, ImageContext, Problem
from jori.tasks.recipes.reasoning.options import rotated


async def check_problem(context: ImageContext, problem: Problem) -> None:
    """The checks that read only text come first, since they cost less."""
    settings = context.settings
    checks = [
        ("blind", "blind", "writer", settings.blind.checks, "blind_solve_rate"),
        ("compose", "check", "writer", settings.compose.checks * (problem.level == "composed"), "agreement"),
        ("verify", "verify", "verifier", settings.verify.checks, "image_agreement"),
    ]
    for stage, prompt, role, tries, signal in checks:
        if problem.verdict or not tries:
            continue
        outcomes = await together(_try(context, problem, prompt, role, number, tries) for number in range(tries))
        if (share := _share_right(outcomes)) is None:
            bad = next(outcome for outcome in outcomes if isinstance(outcome, BadReply))
            problem.verdict = Verdict(stage=stage, reason=bad.reason, detail=bad.detail)
        else:
            setattr(problem, signal, share)
            context.apply_thresholds(problem)


async def _try(
    context: ImageContext, problem: Problem, name: str, role: str, number: int, tries: int
) -> bool | BadReply:
    """Whether the reply ends in the right option. The prompts allow a model to name none."""
    shown = rotated(problem, number)
    parts: list[str | Picture] = [context.picture] if role == "verifier" else []
    parts.append(context.prompt(name, problem=shown.text))
    request = context.request(name, parts, context.settings.questions.max_tokens, WRITING_TEMPERATURE * (tries > 1))
    try:
        reply = await context.client.ask(context.result.bill, role, request._replace(sample=number), str)
    except BadReply as bad:
        context.count_dropped(name, bad.reason)
        return bad
    return read_choice(reply, shown.options) == shown.right


def _share_right(outcomes: Sequence[bool | BadReply]) -> float | None:
    """A reply that was refused or cut off says nothing about the problem."""
    answered = [outcome for outcome in outcomes if isinstance(outcome, bool)]
    return sum(answered) / len(answered) if answered else None
