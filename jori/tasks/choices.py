"""Finds the option that an answer to a multiple-choice question picks."""

import functools
import re
import string
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_OPENING = r"[\s*_\"'`$(\[{]{0,6}"
_CLOSING = r"[*_\"'`$)\]}]{0,6}"
_CALLED = r"(?i:(?:option|choice|image|picture|photo) |보기 ?|선택지 ?|이미지 ?|사진 ?)?"
_STATED = (
    r"(?i:(?:answer|option|choice)(?: is| would be| should be| ?[:=]|\*\*:)|<answer>|\\boxed|i (?:would )?choose)"
    r"|(?:정답|답)(?:은|:| :)"
)
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3}){1,5}|\d{1,18})?(?:\.\d{1,18})?")

_THINK_TAG = re.compile(r"(</?think>)", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)", re.IGNORECASE | re.DOTALL)
_VERDICT = re.compile(rf"(?:{_STATED}):?")
_LABEL = rf"(?:\b{_CALLED}|\()\(?[A-Z]\)?(?![A-Za-z0-9])"
_DISMISSED = re.compile(
    rf"(?i:\bnot|n't|\brather than|\binstead of) {_LABEL}(?:,? but\b)?"
    rf"|{_LABEL}(?: is (?:not\b|wrong|incorrect)| isn't|"
    r"[이가은는] (?:정답이 |답이 )?(?:아[니닙닌]|틀[리렸린립]|오답)\w{0,3})"
)
_POLITE_ENDING = re.compile(r"(?<=[A-Z)])번?(?:이에요|예요|이요|요|이야|야|이죠|죠|다|임|이고|이며)\b")
_CONCLUSION = re.compile(
    rf"(?:(?i:\b(?:is|it's|be|so|thus|therefore|hence|with|pick|select|say|matches)),?|따라서|그러므로|그래서|^)"
    rf"[\s*:]{{0,6}}(?={_LABEL}(?:입니다|[*.]){{0,3}}\Z|\*\*[A-Z][.)] |\([A-Z]\))"
)
_SENTENCE_END = re.compile(r"\n|(?<=[.!])(?<!\b[A-Z]\.) ")
_DOUBT = re.compile(
    r"(?i)n['’]t\b|\b(?:not|no(?= \w)|never|neither|none|cannot|unable|unclear|unsure|impossible|whether|if|sorry)\b"
    r"|\?|아[니닙닌]|않|없|모르|어렵|[인는]지|죄송"
)
_LINE_LABEL = re.compile(r"^[ *(-]{0,6}(?:Option )?([A-Z])[.):]", re.MULTILINE)
_SECOND_PICK = re.compile(
    r"[\W_]{0,8}[A-Z][\W_]{0,8}(?:,|\b(?:or|and)\b|또는|혹은|아니면|이?나|(?=\([A-Z]\)))"
    rf"(?: maybe| perhaps| possibly)?[ *]{{0,4}}{_LABEL}(?! [a-z])"
)
_LONGEST_VERDICT = 400


class Pick(NamedTuple):
    options: tuple[int, ...]  # from 0; several for an answer such as "A and C"
    places: tuple[int, ...] = ()  # where the answer has the label of a single pick


def comparable(text: str) -> str:
    """The same for texts that differ in case, spaces, a last full stop or the spelling of a number."""
    plain = "".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".").strip("$")
    is_number = plain[-1:].isdigit() and _NUMBER.fullmatch(plain)
    return repr(float(plain.replace(",", ""))) if is_number else plain


@functools.cache
def _patterns(labels: str) -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    one = f"[{labels}]"
    joint = r"(?:, and |, or | and | or | ?[,&/] ?|[와과] )"
    picked = rf"(?P<labels>{one}(?:\)?{joint}\(?{one}(?![A-Za-z0-9]|[.,]\d| (?!and |or )[a-z])){{0,25}})"
    # A label that runs on into a word or a sentence is the article A, the pronoun I or a number.
    ended = rf"(?:번|입니다|이다)?(?:{_CLOSING}(?:[.:,](?!\d)| - |[ \t]{{0,4}}(?:\n|\Z|<|\())|[)\]}}]|(?<=[①-⑳]))"
    goes_on = rf"{_CLOSING} (?:is (?:the )?(?:correct|right|answer)|because|since|as)\b|[가이] 정답|번"
    return (
        re.compile(rf"{_OPENING}(?P<labels>(?ai:{one})|{one}{{2,26}}){_CLOSING}\.?\s{{0,6}}"),
        re.compile(rf"{_OPENING}{_CALLED}\(?{picked}(?:{ended}|{goes_on})"),
        re.compile(rf"(?:{_STATED}):?{_OPENING}{_CALLED}\(?{picked}(?:{ended}|{goes_on})"),
    )


def find_pick(answer: str, labels: str, options: Sequence[str]) -> Pick | None:
    """`labels` has a character an option. A label counts before an option's text, and a later verdict before one."""
    alone, opening, stated = _patterns(labels)
    bare = alone.fullmatch(answer)
    if bare and len(bare["labels"]) == 1:
        return _by_label([bare], labels)
    texts = [comparable(option) for option in options]
    if (said := comparable(answer)) in texts:
        return Pick((texts.index(said),))
    if found := [match for match in (bare or opening.match(answer), *stated.finditer(answer)) if match]:
        return _by_label(found, labels)
    return _by_text(answer, options)


def _by_label(found: list[re.Match[str]], labels: str) -> Pick:
    last = found[-1]["labels"]
    if len(last) > 1:
        return Pick(tuple(labels.index(label) for label in re.sub(r" (and|or) ", "", last) if label in labels))
    places = tuple(match.start("labels") for match in found if match["labels"] == last)
    return Pick((labels.casefold().index(last.casefold()),), places)


def _by_text(answer: str, options: Sequence[str]) -> Pick | None:
    """A sentence picks an option if it holds that one alone, as "It is dark red" does of "red" and "dark red"."""
    said = answer.casefold()
    texts = [option.casefold().strip().removesuffix(".") for option in options]
    held = {text for text in texts if (len(text) > 1 or text.isdigit()) and _holds_words(said, text)}
    longest = max(held, key=len, default=None)
    if longest is None or any(_holds_words(said.replace(longest, " "), text) for text in held):
        return None
    return Pick((texts.index(longest),))


def _holds_words(text: str, words: str) -> bool:
    """At its first occurrence. Korean particles may follow."""
    before, found, after = text.partition(words)
    runs_on = re.match(r"[a-z0-9]|[.,]\d", after) or re.search(r"(\w|\d[.,])\Z", before[-2:])
    return bool(found) and not runs_on


def read_choice(reply: str, options: Sequence[str]) -> int | None:
    """The one option, lettered from A, that a model's reply ends up with; None rather than a guess."""
    said = _outside_thinking(unicodedata.normalize("NFKC", reply))
    options = [unicodedata.normalize("NFKC", option) for option in options[: len(string.ascii_uppercase)]]
    picks = {one for answer in _TAGGED.findall(said) or [said] for one in _picks(answer.strip(), options)}
    return picks.pop() if len(picks) == 1 else None


def _outside_thinking(reply: str) -> str:
    first, *rest = _THINK_TAG.split(reply)
    # A reply whose <think> was part of the prompt has only the closing tag.
    parts = [] if rest and "/" in rest[0] else [first]
    parts += [text for tag, text in zip(rest[::2], rest[1::2], strict=True) if "/" in tag]
    if rest and "/" not in rest[-2] and reply.rstrip().lower().endswith("</answer>"):  # it forgot to close
        parts.append("<answer>" + "".join(_TAGGED.findall(rest[-1])[-1:]))
    return "\n".join(parts)


def _picks(answer: str, options: Sequence[str]) -> set[int]:
    """A stated verdict counts first. Without one, how it opens and how it ends must not disagree."""
    if not answer or not options:
        return set()
    if comparable(answer) in map(comparable, options):
        return _named(answer, options)
    answer = _DISMISSED.sub(" ", _POLITE_ENDING.sub("입니다", answer)).strip(" ,.\n")
    for verdict in reversed(list(_VERDICT.finditer(answer))):
        before = answer[max(verdict.start() - _LONGEST_VERDICT, 0) : verdict.start()]
        after = answer[verdict.end() : verdict.end() + _LONGEST_VERDICT].lstrip("* \n")
        by_text = not verdict[0].lower().startswith(("option", "choice"))  # "this option is better than red"
        if not _is_in_doubt(before) and (picks := _named(_SENTENCE_END.split(after)[0], options, by_text)):
            return picks
    return _unstated(answer, options)


def _unstated(answer: str, options: Sequence[str]) -> set[int]:
    sentences, listed = _SENTENCE_END.split(answer), _LINE_LABEL.findall(answer)
    last, goes_through_options = sentences[-1][-_LONGEST_VERDICT:], len(set(listed)) > 1
    picks = set() if goes_through_options else _named(sentences[0], options, by_text=False)
    if _LINE_LABEL.match(last):
        if goes_through_options and (ord(listed[-2]) + 1 == ord(listed[-1]) or _LINE_LABEL.match(sentences[-2])):
            return set()
        picks |= _named(last, options, by_text=False)
    for conclusion in _CONCLUSION.finditer(last):
        if not _is_in_doubt(last[: conclusion.start()]):
            picks |= _named(last[conclusion.end() :], options, by_text=False)
    return picks if picks or goes_through_options else _named(last, options)


def _is_in_doubt(before: str) -> bool:
    """Whether the clause that leads up to a pick denies it or only supposes it."""
    return bool(_DOUBT.search(re.split(r"[.,;!?\n]|\b(?:but|so)\b|지만|므로|니까", before)[-1]))


def _named(sentence: str, options: Sequence[str], by_text: bool = True) -> set[int]:
    labels = string.ascii_uppercase[: len(options)]
    pick = find_pick(sentence, labels, options)
    if pick is None or len(pick.options) > 1:
        return set(pick.options if pick else ())
    text = options[pick.options[0]].strip().removesuffix(".")
    besides = re.sub(re.escape(text), "", sentence, count=1, flags=re.IGNORECASE) if len(text) > 1 else sentence
    if pick.places:
        if pick.places[0] > len("**(Option "):  # a verdict further on, which has been weighed already
            return set()
        return set(range(len(options))) if _SECOND_PICK.match(besides) else set(pick.options)
    alike = {place for place, option in enumerate(options) if comparable(option) == comparable(text)}
    return alike | set(pick.options) if by_text and not _DOUBT.search(besides) else set()
