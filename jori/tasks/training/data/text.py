"""Tokens from a template's markup and users' text. Only markup can give a special token."""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from jori.infra.errors import UserError
from jori.tasks.data.conversations.conversation import Conversation, Message, to_json
from jori.tasks.data.conversations.rewriting import separator_before_calls, with_tools_as_text
from jori.tasks.training.packs import Unfit

# Text, or ids that are settled, with a label that its tokens get.
Segment = tuple[str | np.ndarray, int]
# Unicode sets these two aside for internal use. The guard keeps a special token in a tool's JSON from being one.
_SLOT, _GUARD = "\ufdd0", "\ufdd1"
# Whitespace around the slot of a text, which is gone wherever the template trims that text.
_LEFT, _RIGHT = "\x1e", "\x1f"
_PADDED_SLOT = re.compile(f"({_LEFT}?{_SLOT}{_RIGHT}?)")
_NO_THOUGHT = re.compile(r"<think>\s*</think>\s*$")
_GROUNDING_TOKEN = re.compile(r"<\|(?:object_ref|box|quad)_(?:start|end)\|>")  # data for Qwen2-VL is written in these
_SHORT = 32  # characters


class _Turn(NamedTuple):
    """What a template needs to know of a turn."""

    role: str
    is_image: tuple[bool, ...]  # per part
    calls: str = "[]"


_EXCHANGE = (_Turn("user", (False,)), _Turn("assistant", (False,)))


class ChatTokenizer:
    def __init__(self, tokenizer: Any, image_mark: str, markup_tokens: Collection[str] = ()) -> None:
        """`markup_tokens` are special, whatever the tokenizer says."""
        self.tokenizer, self.image_mark = tokenizer, image_mark
        described = json.loads(tokenizer.backend_tokenizer.to_str())
        for token in described["added_tokens"]:
            token["special"] &= not _GROUNDING_TOKEN.fullmatch(token["content"])
            token["special"] |= token["content"] in markup_tokens
        # SentencePiece puts a space before a whole text, and must not put one before each of its runs.
        self._first_space = ""
        pre_tokenizer = described["pre_tokenizer"] or {}
        for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
            if step.get("prepend_scheme") == "first":
                step["prepend_scheme"], self._first_space = "never", " "
        whole, bare = (tokenizer.encode("a", add_special_tokens=special) for special in (True, False))
        self.opening: list[int] = whole[: whole.index(bare[0])]  # what the tokenizer begins every text with
        self.plain = Tokenizer.from_str(json.dumps(described))
        self.plain.no_truncation()
        self.plain.no_padding()
        self.plain.post_processor, self.plain.encode_special_tokens = None, True
        self.special = {
            token.content: id for id, token in self.plain.get_added_tokens_decoder().items() if token.special
        }
        self.pattern = re.compile("(" + "|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) + ")")
        self.markup = functools.lru_cache(1024)(self._markup)
        self.frame = functools.lru_cache(1024)(self._frame)
        self.order_shown = functools.lru_cache(1024)(self._order_shown)
        self.short_run = functools.lru_cache(4096)(self._run)

    def _markup(self, text: str) -> list[str | np.ndarray]:
        parts = [self.special.get(part, part) for part in self.pattern.split(text) if part]
        runs = itertools.groupby(parts, lambda part: isinstance(part, str))
        return ["".join(map(str, run)).replace(_GUARD, "") if is_text else np.array(list(run)) for is_text, run in runs]

    def _render(self, turns: Iterable[_Turn], tools: str) -> str:
        return self._render_with_marks(turns, tools).replace(self.image_mark, _SLOT)

    def _render_with_marks(self, turns: Iterable[_Turn], tools: str = "[]") -> str:
        text, image = {"type": "text", "text": _LEFT + _SLOT + _RIGHT}, {"type": "image"}
        messages: list[dict[str, Any]] = []
        for turn in turns:
            messages.append({"role": turn.role, "content": [image if is_image else text for is_image in turn.is_image]})
            if calls := json.loads(turn.calls):
                messages[-1]["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        rendered: str = self.tokenizer.apply_chat_template(
            messages, json.loads(tools) or None, tokenize=False, add_generation_prompt=messages[-1]["role"] == "user"
        )
        return rendered

    def _frame(self, turns: tuple[_Turn, ...], tools: str = "[]") -> list[str]:
        """Markup and the parts' slots in turn. The template never sees their text, so it cannot drop a <think> part."""
        try:
            rendered = self._render(turns, tools)
        except (TemplateError, TypeError) as error:
            raise Unfit(f"The model's chat template refuses a conversation: {str(error).rstrip('.')}.") from None
        if not (self.tokenizer.bos_token and rendered.startswith(self.tokenizer.bos_token)):
            space = "" if self.pattern.match(rendered) or rendered.startswith(" ") else self._first_space
            rendered = "".join(self.tokenizer.convert_ids_to_tokens(self.opening)) + space + rendered
        if len(around := _PADDED_SLOT.split(rendered)) == 1 + 2 * sum(len(turn.is_image) for turn in turns):
            return around
        if tools != "[]" or any(turn.role == "tool" or turn.calls != "[]" for turn in turns):
            raise Unfit("The model's chat template does not show all of a row's `tools`, `tool_calls` and results.")
        raise UserError("The model's chat template does not show each text and image of a conversation once.")

    @functools.cached_property
    def _template_shows_tools(self) -> bool:
        offered, called = "offered_function", "called_function"
        tool = {"name": offered, "description": "", "parameters": {"type": "object", "properties": {}}}
        calls = to_json([{"name": called, "arguments": {}}])
        turns = [_Turn("user", (False,)), _Turn("assistant", (False,), calls), _Turn("tool", (False,))]
        with suppress(TemplateError, TypeError):
            rendered = self._render(turns, to_json([{"type": "function", "function": tool}]))
            if offered in rendered and called in rendered and rendered.count(_SLOT) == len(turns):
                # Calls are learned up to the end of their turn, so that must be marked as an answer's is.
                return self.end_of_answer in map(self.special.get, self.pattern.findall(rendered.split(_SLOT)[2]))
        return False

    def _order_shown(self, is_image: tuple[bool, ...]) -> list[bool]:
        """LLaVA's templates show a turn's images before its text, and Mistral's does if it has one of each."""
        rendered = self._render_with_marks([_Turn("user", is_image)])
        shown = [found != _SLOT for found in re.findall(f"{re.escape(self.image_mark)}|{_SLOT}", rendered)]
        return shown if sorted(shown) == sorted(is_image) else list(is_image)

    def _parts(self, message: Message) -> list[str | None]:
        """In the order in which the template shows them."""
        if None not in message.parts:
            return list(message.parts) or [""]
        texts = (part for part in message.parts if part is not None)
        order = self.order_shown(tuple(part is None for part in message.parts))
        return [None if is_image else next(texts) for is_image in order]

    def _guarded_json(self, value: Any) -> str:
        if not value:
            return "[]"
        text = to_json(value).replace(_SLOT, "\ufffd")
        return self.pattern.sub(lambda token: token[0][0] + _GUARD + token[0][1:], text)

    def conversation(self, conversation: Conversation, images: Iterable[str]) -> list[Segment]:
        """A token of message i has the label i + 1 if it is the assistant's, and every other the label 0.

        `images` are spelled as markup. A last question opens its answer.
        """
        labels = [index + 1 for index, message in enumerate(conversation.messages) if message.role == "assistant"]
        if {"tools", "tool_calls"}.intersection(conversation.special_fields) and not self._template_shows_tools:
            conversation = with_tools_as_text(conversation)
        turns = _turns(conversation.messages)
        around = iter(self.frame(tuple(map(self._shape, turns)), self._guarded_json(conversation.tools)))
        spelled, next_label = iter(images), iter(labels)
        pieces: list[Segment] = []
        markup, label = next(around), 0  # the markup that comes next, and the label of the text before it
        for turn in turns:
            if turn[0].role != "assistant":
                for part in self._parts(turn[0]):
                    pieces += self._between(markup, label)
                    slot = next(around)
                    shown = self.markup(next(spelled)) if part is None else _trimmed([part], slot)
                    pieces += [(piece, 0) for piece in shown]
                    markup, label = next(around), 0
                continue
            text = "".join(message.text for message in turn)
            if text.lstrip().startswith("<think>"):
                markup = _NO_THOUGHT.sub("", markup)  # which Qwen's thinking templates put before a plain answer
            pieces += self._between(markup, label)
            only_calls = turn[-1].tool_calls and not separator_before_calls(text)
            slot = next(around) + _RIGHT * bool(only_calls)
            pieces += [(said, next(next_label)) for said in _trimmed([message.text for message in turn], slot)]
            markup, label = self._missing_end + next(around), pieces[-1][1]
            if only_calls:
                markup = markup.lstrip("\n")  # the template took the slot for a text
        return pieces + self._between(markup, label)

    def _shape(self, turn: list[Message]) -> _Turn:
        if turn[0].role == "assistant":
            return _Turn("assistant", (False,), self._guarded_json([call._asdict() for call in turn[-1].tool_calls]))
        return _Turn(turn[0].role, tuple(part is None for part in turn[0].parts) or (False,))

    @functools.cached_property
    def _missing_end(self) -> str:
        """LLaVA-1.5's template ends an answer with no token. Without one, a model would not learn to stop."""
        return "" if self.pattern.search(self.frame(_EXCHANGE)[-1]) else self.tokenizer.eos_token or ""

    @functools.cached_property
    def end_of_answer(self) -> int:
        if not (token := self.pattern.search(self._missing_end + self.frame(_EXCHANGE)[-1])):
            raise UserError("The model's chat template ends an answer with no special token.")
        return self.special[token[0]]

    def _between(self, markup: str, label: int) -> list[Segment]:
        """After an answer, its calls and its end-of-turn token have its label."""
        tokens = self.pattern.finditer(markup) if label else ()
        end = next((token.end() for token in tokens if self.special[token[0]] == self.end_of_answer), 0)
        answer, rest = self.markup(markup[:end]), self.markup(markup[end:])
        return [(piece, label) for piece in answer] + [(piece, 0) for piece in rest]

    def tokenize(self, pieces: Iterable[Segment]) -> tuple[np.ndarray, np.ndarray]:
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


def _trimmed(texts: list[str], slot: str) -> list[str]:
    """The texts that fill one slot, without the outer whitespace that the template would take off."""
    texts[0] = texts[0] if _LEFT in slot else texts[0].lstrip()
    texts[-1] = texts[-1] if _RIGHT in slot else texts[-1].rstrip()
    return texts


def _turns(messages: Iterable[Message]) -> list[list[Message]]:
    """Adjacent messages of the assistant are one turn."""
    turns: list[list[Message]] = []
    for message in messages:
        if turns and turns[-1][-1].role == message.role == "assistant":
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns
