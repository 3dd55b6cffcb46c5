"""A question with its answer and options, and how options are found in a question's text."""

import itertools
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.questions.choices import comparable, find_pick
from jori.tasks.data.readers.records import BadRow

ALPHABETS = (string.ascii_uppercase, string.ascii_lowercase, "123456789", "①②③④⑤⑥⑦⑧⑨⑩", "가나다라마바사")


class Choices(NamedTuple):
    """The options of a question, and how they were written."""

    options: Sequence[str]
    right: int
    places: Sequence[int]  # the offsets of the right option's label in the answer
    alphabet: str = ALPHABETS[0]
    label: str = "{}. "
    separator: str = "\n"
    tail: str = ""  # what follows the last option

    def written(self, options: Sequence[str]) -> str:
        labelled = (self.label.format(self.alphabet[index]) + option for index, option in enumerate(options))
        return self.separator.join(labelled) + self.tail


class Turn(NamedTuple):
    stem: str  # the question, up to its options
    answer: str
    choices: Choices | None = None
    unclear: bool = False  # it has options, which are left in the stem because they or the answer are ambiguous

    @property
    def question(self) -> str:
        return self.stem + self.choices.written(self.choices.options) if self.choices else self.stem

    @property
    def image_count(self) -> int:
        return self.question.count(IMAGE_MARK)


class Sample(NamedTuple):
    turns: Sequence[Turn]
    system: str | None = None
    numbered: bool = False  # the source wrote <image 1>, which names an image besides placing it
    # What the source says of a row that is one of a pair already.
    counterpart: str | None = None
    answerable: bool | None = None
    method: str | None = None
    unchanged: dict[str, Any] | None = None  # the stored columns of a row that gets no twin and no other change

    def dump(self) -> bytes:
        return orjson.dumps(self, default=list)

    @classmethod
    def load(cls, content: bytes) -> "Sample":
        turns, *rest = orjson.loads(content)
        return cls(
            [Turn(stem, answer, choices and Choices(*choices), unclear) for stem, answer, choices, unclear in turns],
            *rest,
        )


_LABEL = re.compile(
    r"(?<![^\s:?>,;])(?<![Ii]mage )(?<![Pp]hoto )(?<![Pp]icture )(?<!이미지 )(?<!사진 )"
    r"(?:(?P<open>\(|\[|Option |)(?P<letter>[A-Za-z1-9가나다라마바사])(?P<close>[.:](?=[ \t<])|[)\]][.:]?)"
    r"|(?P<circled>[①-⑩]))(?P<gap>[ \t]{0,4})"
)
# Every list has a second label, and most questions have nothing like one.
_SECOND_LABEL = re.compile(r"[Bb2나][.:)\]]|②")
_INSTRUCTION = re.compile(
    r"(?<=\s)(?:Answer|Please|Choose|Select|Respond|Reply|Only answer|정답[을만은의]|답[을만은])\b"
)
_LONGEST_BARE_ANSWER = 80


def read_turn(question: str, answer: str) -> Turn:
    labels, alphabet = listed_labels(question)
    if not labels:
        return Turn(question, answer)
    *options, last = [
        question[label.end() : following.start() if following else None]
        for label, following in itertools.zip_longest(labels, labels[1:])
    ]
    separator = _separator(options)
    ending = re.search(r"\n", last) or _INSTRUCTION.search(last)
    last_option = last[: ending.start() if ending else None].rstrip()
    if not any(IMAGE_MARK in option for option in options) and not last_option.startswith(IMAGE_MARK):
        last_option = last_option.partition(IMAGE_MARK)[0].rstrip()  # the question's images may follow its options
    options = [*(option.rstrip().removesuffix(separator.strip()) for option in options), last_option]

    first = labels[0]
    label = ("{}" if first["circled"] else f"{first['open']}{{}}{first['close']}") + first["gap"]
    choices = Choices(options, 0, (), alphabet, label, separator, last[len(last_option) :])
    # Parts of a question, or steps, are listed in the same way, and then the answer goes through them.
    if len(listed_labels(answer)[0]) == len(options) and not re.search(r"(?i)answer|정답", answer):
        return Turn(question, answer, unclear=True)
    try:
        turn = answered(question[: first.start()], choices, answer)
    except BadRow:
        is_multiple_choice = alphabet[0] in "A①" and len(answer) <= _LONGEST_BARE_ANSWER
        if is_multiple_choice or len(answer.strip("(). ")) == 1:
            raise
        return Turn(question, answer, unclear=True)
    return turn if turn.choices and _have_clear_ends(options, separator) else Turn(question, answer, unclear=True)


def answered(stem: str, choices: Choices, answer: str) -> Turn:
    """The turn, with the option that its answer picks."""
    pick = find_pick(answer, choices.alphabet[: len(choices.options)], choices.options)
    if pick is None:
        raise BadRow("answer_not_in_options", f"The answer is none of the {len(choices.options)} options.")
    right = pick.options[0]
    # Among "1) 2  2) 4", the answer 2 could be either.
    texts = [comparable(option) for option in choices.options] if choices.alphabet[0] == "1" else []
    if len(pick.options) > 1 or comparable(answer) in texts[:right] + texts[right + 1 :]:
        return Turn(stem + choices.written(choices.options), answer, unclear=True)
    return Turn(stem, answer, choices._replace(right=right, places=pick.places))


def listed_labels(text: str) -> tuple[list[re.Match[str]], str]:
    """The last run of labels in one style that count up from the first, and their alphabet."""
    if not _SECOND_LABEL.search(text):
        return [], ""
    runs: dict[tuple[str, ...], list[re.Match[str]]] = {}
    best: tuple[list[re.Match[str]], str] = [], ""
    for label in _LABEL.finditer(text):
        letter = label["letter"] or label["circled"]
        alphabet = next(alphabet for alphabet in ALPHABETS if letter in alphabet)
        style, index = (alphabet, label["open"], label["close"]), alphabet.index(letter)
        run = runs.get(style, [])
        # In a list of lines, a label within a line is part of an option, as in "A. Vitamin B. ...".
        if run and _starts_line(run[0]) and not _starts_line(label) and f"\n{label[0]}" in text[label.end() :][:2000]:
            continue
        if index == 0:
            runs[style] = [label]
        elif index == len(run):
            run.append(label)
            # Numbered statements may come before or inside lettered options.
            if not best[0] or alphabet[0] in "A①" or best[1][0] not in "A①":
                best = run, alphabet
    return best


def _starts_line(label: re.Match[str]) -> bool:
    return label.string[label.start() - 1 : label.start()] in ("", "\n")


def _separator(options: Sequence[str]) -> str:
    first = options[0].rstrip()
    mark = (
        first[-1:] if first[-1:] in (",", ";") and all(option.rstrip()[-1:] == first[-1] for option in options) else ""
    )
    return mark + options[0][len(first) :]


def _have_clear_ends(options: Sequence[str], separator: str) -> bool:
    """Within a sentence, as in "(A) a cat or (B) a dog?", an option cannot be moved or changed."""
    if not all(options) or any("\n" in option for option in options):
        return False
    runs_on = "?" in options[-1] or options[-2].endswith((" or", " and", "또는"))
    goes_past_image = all(option == IMAGE_MARK for option in options[:-1]) and options[-1] != IMAGE_MARK
    return "\n" in separator or not (runs_on or goes_past_image)
