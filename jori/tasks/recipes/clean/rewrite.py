"""The stage `rewrite`: a model recaptions or translates the rows that stay."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jori.infra.concurrency import together
from jori.infra.hashing import fingerprint
from jori.schemas.clean import CleanSettings, RewriteSettings
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import without_marks
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.prompts import Prompts, fill, read_prompt_file
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.samples import Models, Reject, Sample
from jori.tasks.engine.user_steps import UserStep
from jori.tasks.recipes.clean.answers import loops
from jori.tasks.recipes.clean.refusals import is_refusal
from jori.tasks.recipes.clean.rows import CAPTION_PROMPTS, masked
from jori.tasks.recipes.clean.scores import caption_of, quoted

REVISION = 2
BUILT_IN = ("recaption", "translate")
_BLANKS = {"text", "question", "language"}
_SHOWN_IMAGES, _QUESTION_CHARS = 8, 2000
_LANGUAGES = {"ko": "Korean", "en": "English", "ja": "Japanese", "zh": "Chinese"}
# These are kept out of the requests, so that no model can lose or move one.
_STRUCTURE = re.compile(rf"(\s*(?:{IMAGE_MARK}|</?think>|</?answer>)\s*)")
# These must come back as they went.
_PLACEHOLDERS = re.compile(
    r"<bbox>|<ref-object>|<\|\w+\|>|</?(?:box|ref|point)>|[\[(]\s*[-\d.]+(?:,\s*[-\d.]+)+\s*[\])]"
    r"|<[a-z_]*\d+>|\b[xy]\d?=[\"']?-?\d+(?:\.\d+)?|(?<=<box>)[-\d., ]+"
)
_CALLS = re.compile(r"(?:[\w.]+\([^\n]*\)(?:\s*\n|\Z))++", re.ASCII)  # an agent's actions
_WORD = re.compile(r"[^\W\d_]{2}|[가-힣一-鿿]")


class _Rewriter(NamedTuple):
    prompts: Prompts  # only "rewrite"
    settings: RewriteSettings
    caption_prompt: str | None
    tokens: Tokens

    async def rewrite(self, sample: Sample, models: Models) -> list[dict[str, Any]] | None:
        messages = sample.messages
        if not (chosen := list(self._chosen(messages))):
            return None
        turns = await together(self._rewrite_turn(sample, models, index) for index in chosen)
        contents = dict(zip(chosen, turns, strict=True))
        rewritten = [turn | {"content": contents.get(index, turn["content"])} for index, turn in enumerate(messages)]
        if self._language() == "Korean":  # or the row would teach answering English requests in Korean
            rewritten[0]["content"] = rewritten[0]["content"].replace(CAPTION_PROMPTS["en"], CAPTION_PROMPTS["ko"])
        elif self._language() == "English":
            rewritten[0]["content"] = rewritten[0]["content"].replace(CAPTION_PROMPTS["ko"], CAPTION_PROMPTS["en"])
        # The model may have read personal data from an image.
        return masked({"messages": rewritten}, self.tokens)["messages"] if rewritten != messages else None

    def _language(self) -> str | None:
        given = self.settings.language
        return given and _LANGUAGES.get(given.lower(), given.capitalize())

    def _chosen(self, messages: list[dict[str, Any]]) -> Iterator[int]:
        turns = self.settings.turns or ("all" if self.settings.prompt == "translate" else "captions")
        if turns == "captions":  # later turns may refer to the old caption
            yield from [index] if (index := caption_of(messages, self.caption_prompt)) == len(messages) - 1 else ()
            return
        for index, turn in enumerate(messages):
            is_learned = turn["role"] == "assistant" and turn.get("weight") != 0
            if is_learned or (turns == "all" and turn["role"] != "tool"):
                yield index

    async def _rewrite_turn(self, sample: Sample, models: Models, index: int) -> str:
        earlier = [turn["content"] for turn in sample.messages[:index] if turn["role"] == "user"]
        question = "".join(earlier[-1:]).replace(IMAGE_MARK, "").strip()[-_QUESTION_CHARS:]
        pieces = _STRUCTURE.split(sample.messages[index]["content"])
        for place in range(0, len(pieces), 2):
            # An option's letter, a number, a box or an action is the same in any language.
            text = pieces[place].strip()
            if _WORD.search(_PLACEHOLDERS.sub("", text)) and not self._is_added(text) and not _CALLS.fullmatch(text):
                pieces[place] = pieces[place].replace(text, await self._ask(sample, models, text, question))
        return "".join(pieces)

    def _is_added(self, text: str) -> bool:
        return text in CAPTION_PROMPTS.values() and self._language() in ("Korean", "English")

    async def _ask(self, sample: Sample, models: Models, text: str, question: str) -> str:
        settings = self.settings
        language = self._language() or _LANGUAGES.get(language_of(text), "the language of the existing text")
        prompt = fill(
            self.prompts, "rewrite", "en", text=quoted(text), question=question or "(none)", language=language
        )
        images = sample.images[: _SHOWN_IMAGES * settings.show_images]
        reply = await models.ask(prompt, images, max_tokens=settings.max_tokens, temperature=settings.temperature)
        if is_refusal(reply) and not is_refusal(text):
            raise Reject("refusal", "The writer declined to rewrite it.")
        if loops(reply, question) and not loops(text, question):
            raise Reject("loop", "The rewritten text repeats itself.")
        if _placeholders(reply) != _placeholders(text):
            raise Reject("changed_coordinates", "The rewritten text has other boxes, points or placeholders.")
        return without_marks(reply.strip())


def _placeholders(text: str) -> Counter[str]:
    return Counter("".join(found.split()) for found in _PLACEHOLDERS.findall(text))


def rewrite_step(settings: CleanSettings, prompts: Prompts) -> UserStep | None:
    if not (name := settings.rewrite.prompt):
        return None
    template = prompts[f"{name}.en.txt"] if name in BUILT_IN else read_prompt_file(name, _BLANKS)
    chosen = settings.rewrite.model_copy(update={"prompt": name if name in BUILT_IN else None})
    rewriter = _Rewriter({"rewrite.en.txt": template}, chosen, settings.caption_prompt, settings.pii.chosen_tokens)
    key = fingerprint(REVISION, rewriter)
    return UserStep("rewrite", key, rewriter.rewrite, lambda _, messages: messages, roles=["writer"])
