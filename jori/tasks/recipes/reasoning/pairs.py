"""Preference pairs: right over wrong, and short over long among the right."""

from collections.abc import Iterator

from jori.tasks.recipes.reasoning.records import Problem, Thought

Pair = tuple[str, Thought, Thought]  # its kind, the chosen and the rejected


def pairs_of(problem: Problem, min_length_ratio: float) -> list[Pair]:
    """No reply is chosen twice. Two that open alike differ only in what is to be learnt, so they come first."""
    chosen: dict[str, Pair] = {}
    for pair in _candidates(problem, min_length_ratio):
        chosen.setdefault(pair[1].think, pair)
    return list(chosen.values())


def _candidates(problem: Problem, min_length_ratio: float) -> Iterator[Pair]:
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
    right, wrong = (
        [one for one in problem.thoughts if (one.choice == problem.right) is good] for good in (True, False)
    )
    if right and wrong:
        yield "correctness", right[-1], wrong[-1]
