"""The reward that travels with exported problems, so that training reads a reply as the flow did, without jori."""

import inspect

from jori.tasks.data.questions import choices
from jori.tasks.export.folder import REWARD_MODULE

_REWARDS = '''

def _score(reply, options, answer):
    return float(read_choice(reply, list(options)) == string.ascii_uppercase.index(answer))


def accuracy(completions, options, answer, **_):
    """For TRL, whose completions are messages, and ms-swift, whose are text."""
    replies = [one if isinstance(one, str) else one[-1]["content"] for one in completions]
    return list(map(_score, replies, options, answer))


def compute_score(solution_str, ground_truth, extra_info, **_):
    """For verl."""
    return _score(solution_str, extra_info["options"], ground_truth)
'''


def reward_file() -> dict[str, bytes]:
    return {f"{REWARD_MODULE}.py": (inspect.getsource(choices) + _REWARDS).encode()}
