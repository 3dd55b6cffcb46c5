"""Keeps text from being taken for a model's control tokens."""

import re2

# What a trainer, or a model's tokenizer, would take for media or for the end of a turn. Grounding tokens such as
# <|box_start|> are not among them: a conversation may mean those.
_PLACEHOLDER = re2.compile(
    r"(?i)</?\|?[\w-]*(?:image|img|video|audio|vision_|_of_turn)[\w-]*\|?>"
    r"|<\|(?:im_start|im_end|endoftext|eot_id)\|>|\{\{(?:image|video|audio)\}\}|\[IMG\]"
)


def as_text(text: str) -> str:
    """Puts a space after the first character of every placeholder."""
    return _PLACEHOLDER.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)
