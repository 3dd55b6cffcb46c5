"""Tokens from a template's markup and users' text. Only markup can give a special token."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from jori.infra.errors import UserError
from jori.tasks.training.data.layouts import Turn, Unfit

# Text, or ids that are settled, with a label that its tokens get.
Piece = tuple[str | np.ndarray, int]
_SLOT = "\ue000"
_NO_THOUGHT = re.compile(r"<think>\s*</think>\s*$")
_SHORT = 32  # characters


class Speller:
    def __init__(self, tokenizer: Any, image_mark: str) -> None:
        self.tokenizer, self.image_mark = tokenizer, image_mark
        self.plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.plain.no_truncation()
        self.plain.no_padding()
        self.plain.post_processor, self.plain.encode_special_tokens = None, True
        self.special = {one.content: id for id, one in self.plain.get_added_tokens_decoder().items() if one.special}
        self.pattern = re.compile("(" + "|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) + ")")
        self.markup = functools.lru_cache(1024)(self._markup)
        self.frame = functools.lru_cache(1024)(self._frame)
        self.short_run = functools.lru_cache(4096)(self._run)

    def _markup(self, text: str) -> list[str | np.ndarray]:
        parts = [self.special.get(part, part) for part in self.pattern.split(text) if part]
        runs = itertools.groupby(parts, lambda part: isinstance(part, str))
        return ["".join(map(str, run)) if is_text else np.array(list(run)) for is_text, run in runs]

    def _frame(self, shape: tuple[tuple[str, tuple[bool, ...]], ...]) -> list[str]:
        """The markup around the parts. The template never sees their text, so it cannot drop a <think> part."""
        text, image = {"type": "text", "text": _SLOT}, {"type": "image"}
        messages = [{"role": role, "content": [image if one else text for one in parts]} for role, parts in shape]
        rendered = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=shape[-1][0] == "user"
        )
        around = rendered.replace(self.image_mark, _SLOT).split(_SLOT)
        if len(around) != 1 + sum(len(parts) for _, parts in shape):
            raise UserError("The model's chat template does not show each text and image of a conversation once.")
        return around

    def conversation(self, turns: Sequence[Turn], images: Iterable[str]) -> list[Piece]:
        """What is learned has the label 1. `images` are spelled as markup. A last question opens its answer."""
        around = self.frame(tuple((turn.role, tuple(part is None for part in turn.parts)) for turn in turns))
        parts = [(turn, part) for turn in turns for part in turn.parts]
        pieces: list[Piece] = []
        spelled, answered = iter(images), False
        for before, (turn, part) in zip(around, parts, strict=False):
            if turn.role == "assistant" and str(part).lstrip().startswith("<think>"):
                before = _NO_THOUGHT.sub("", before)  # which Qwen's thinking templates put before a plain answer
            pieces += self._between(before, answered)
            answered = turn.role == "assistant"
            if part is None:
                pieces += [(one, 0) for one in self.markup(next(spelled))]
            else:
                start, end = turn.unlearned
                pieces += [(part[:start], answered), (part[start:end], 0), (part[end:], answered)]
        return pieces + self._between(around[-1], answered)

    @functools.cached_property
    def end_of_answer(self) -> int:
        if not (token := self.pattern.search(self.frame((("user", (False,)), ("assistant", (False,))))[-1])):
            raise UserError("The model's chat template ends an answer with no special token.")
        return self.special[token[0]]

    def _between(self, markup: str, ends_answer: bool) -> list[Piece]:
        end = token.end() if ends_answer and (token := self.pattern.search(markup)) else 0
        return [(one, 1) for one in self.markup(markup[:end])] + [(one, 0) for one in self.markup(markup[end:])]

    def spell(self, pieces: Iterable[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and their labels. Adjoining texts are tokenized as one; a token has its last character's label."""
        spelled = []
        for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece[0], str)):
            if not is_text:
                spelled += [(ids, np.full(len(ids), label, np.int32)) for ids, label in group]
            elif run := tuple((str(text), label) for text, label in group if text):
                spelled.append((self.short_run if sum(len(text) for text, _ in run) < _SHORT else self._run)(run))
        tokens, labels = zip(*spelled, strict=True)
        return np.concatenate(tokens).astype(np.int64), np.concatenate(labels)

    def _run(self, run: tuple[tuple[str, int], ...]) -> tuple[np.ndarray, np.ndarray]:
        texts, labels = zip(*run, strict=True)
        try:
            encoding = self.plain.encode("".join(texts), add_special_tokens=False)
        except TypeError:
            raise Unfit("A text is not valid Unicode.") from None
        ids = np.array(encoding.ids, np.int64)
        if len(set(labels)) == 1:
            return ids, np.full(len(ids), labels[0], np.int32)
        ends = [end for _, end in encoding.offsets]
        return ids, np.array(labels, np.int32)[np.searchsorted(np.cumsum(list(map(len, texts))), ends)]
