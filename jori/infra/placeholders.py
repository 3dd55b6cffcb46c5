"""Keeps text from being taken for a model's control tokens, or for a trainer's marks."""

import functools
from typing import Any

import re2

# Grounding tokens such as <|box_start|> are not among these: a conversation may mean those.
_TURN_TOKENS = r"<\|(?:im_start|im_end|endoftext|eot_id)\|>"
_MEDIA_TOKENS = (
    r"<\|[\w-]*(?:image|img|video|audio|vision_)[\w-]*\|?>|<[\w-]*(?:image|img|video|audio)\|>"
    r"|<(?:start|end)_of_(?:turn|image|audio|utterance)>|<(?:image|audio|video)_soft_token>"
    r"|<IMG_CONTEXT>|<fake_token_around_image>|<global-img>"
)
# What any model's server might take for media or for the end of a turn.
_PLACEHOLDER = re2.compile(
    r"(?i)</?\|?[\w-]*(?:image|img|video|audio|vision_|_of_turn)[\w-]*\|?>"
    rf"|{_TURN_TOKENS}|\{{\{{(?:image|video|audio)\}}\}}|\[IMG\]"
)


def _broken_up(match: Any) -> str:
    return f"{match[0][0]} {match[0][1:]}"


def as_text(text: str) -> str:
    """For a request to a model of any kind. Puts a space after the first character of every placeholder."""
    return _PLACEHOLDER.sub(_broken_up, text)


def escaped_for_trainer(text: str, marks: tuple[str, ...]) -> str:
    """Breaks up the trainer's own marks, and control tokens, which trainers leave to the tokenizer. HTML stays."""
    return _pattern(marks).sub(_broken_up, text) if "<" in text else text


@functools.cache
def _pattern(marks: tuple[str, ...]) -> Any:
    return re2.compile("|".join([*map(re2.escape, marks), _TURN_TOKENS, _MEDIA_TOKENS]))
