"""Finds the option that an answer to a multiple-choice question picks.

Exports copy this file as their reward function, so it imports only the standard library.
"""

import functools
import re
import string
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

_OPENING = r"[\s*_\"'`$(\[{]{0,6}"
_CLOSING = r"[*_\"'`$)\]}]{0,6}"
_CALLED = r"(?i:(?:option|choice|image|picture|photo) |보기 ?|선택지 ?|이미지 ?|사진 ?)?"
_STATED = (
    r"(?i:(?:answer|option|choice)(?: is| would be| should be| ?[:=]|(?:\*\*|[\"']) ?:| [-–—] )"
    r"|<answer>|\\boxed|i (?:would )?choose)|(?:정답|답)(?:은|:| :)|答案(?:是|为|:)"
)
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:[, ]\d{3}){1,5}|\d{1,24})?(?:\.\d{1,24})?")
_EXPONENT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_BETWEEN_DIGITS = re.compile(r"(?<=\d)(,?)\s+(?=\d)")

# LaTeX commands that change only how their argument looks.
STYLE_COMMANDS = (
    r"text(?:bf|it|rm|sf|tt|sc|normal)?|math(?:bf|it|rm|sf|tt|cal|bb|normal)|bm|boldsymbol|pmb|emph|underline|mbox"
    r"|operatorname|ensuremath|(?:text)?color\{\w{1,20}\}"
)
_BRACE = re.compile(rf"\\[{{}}]|\\(?P<command>{STYLE_COMMANDS}|boxed|fbox|framebox) ?\{{|[{{}}]")
_MARKUP = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"~~[^~\n]{1,200}~~|<del>[^<\n]{1,200}</del>", ""),  # struck out, so taken back
        (r"\\\\(?=[()\[\]]|text|math|boxed)", r"\\"),  # escaped twice, as within JSON
        (r"<\|begin_of_box\|>", r"\\boxed{"),
        (r"<\|end_of_box\|>", "}"),
        (r"\\(?:begin|end)\{[a-z]{1,20}\*?\}|\\(?:[,;: ]|q?quad\b)|&nbsp;", " "),
        (r"\\[()\[\]!]|\\?\$|\\(?:left|right|[bB]igg?|(?:display|text)style|bf|rm|it|[lL]arge)(?![A-Za-z])", ""),
        (r"\\(?=[%&#_*.])", ""),
        (r"```(?:[a-z]{2,12}$)?|`|</?(?:b|i|u|em|strong|code|mark|span)(?: [a-z]+=[^<>]{0,99})?>", ""),
        (r"<br ?/?>|</?p>", "\n"),
        (r"^ {0,3}(?:#{1,6}|>) ", ""),
        (r"\*\*([A-Z])[.)] ", r"(\1) "),  # in bold, it is a label even within a sentence
        (r"\*\*\*?|(?<![A-Za-z0-9])__|__(?![A-Za-z0-9])", ""),
        (r"(?<![\w*])([*_])(?=\S)([^*_\n]{1,200})(?<=\S)\1(?![A-Za-z0-9])", r"\2"),
        (r"。", ". "),
        (r"[^\S\n]+", " "),
        (r"(?<=[({]) | (?=[)}.,\"]\B|입니다|번)|^ | $", ""),
    ]
]

_THINK_TAG = re.compile(r"(</?think>)", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)", re.IGNORECASE | re.DOTALL)
_LABEL = rf"(?:\b{_CALLED}|\()\(?[A-Z]\)?번?(?![A-Za-z0-9])"
_CORRECTION = (
    r"(?i:\b(?:actually|wait|no|sorry|correction|i meant?|on second thoughts?)[,:.!]?"
    rf"(?: it(?:['’]s| is| should be| must be))?) (?={_LABEL}\.?(?:\n|\Z))"
)
_VERDICT = re.compile(
    rf"(?:{_STATED}):?|(?i:^(?:final )?answer(?=\n| \(?(?-i:[A-Z])\)?\.?$))|{_CORRECTION}", re.MULTILINE
)
_NO_OPTION = re.compile(
    r"(?i)[\W_]{0,4}(?:none\b|neither\b|n/a\b|unknown\b|(?:i )?(?:cannot|can['’]t|don['’]t know)"
    r"|not (?:listed|among|in\b|available|provided|given)|없)"
)
_CALLED_WRONG = re.compile(r"[\W_]{0,8}[A-Z][\W_]{0,8}(?:is )?(?:wrong|incorrect)\W{0,3}\Z")
_DISMISSED = re.compile(
    rf"(?i:\bnot|n't|\brather than|\binstead of) {_LABEL}(?:,? but\b)?"
    rf"|{_LABEL}(?: is (?:not\b|wrong|incorrect)| isn't|"
    r"[이가은는] (?:정답이 |답이 )?(?:아[니닙닌]|틀[리렸린립]|오답)\w{0,3})"
)
_POLITE_ENDING = re.compile(r"(?<=[A-Z)])번?(?:이에요|예요|이요|요|이야|야|이죠|죠|다|임|이고|이며)\b")
_CONCLUSION = re.compile(
    rf"(?:(?i:\b(?:is|it's|be|so|thus|therefore|hence|with|pick|select|say|matches)),?|따라서|그러므로|그래서|^)"
    rf"[\s*:]{{0,6}}(?={_LABEL}(?:입니다|[*.]){{0,3}}\Z|\([A-Z]\))"
)
_SENTENCE_END = re.compile(r"\n|(?<=[.!])(?<!\b[A-Z]\.) ")
_DOUBT = re.compile(
    r"(?i)n['’]t\b|\b(?:not|no(?= \w)|never|neither|none|cannot|unable|unclear|unsure|impossible|whether|if|sorry)\b"
    r"|\?|아[니닙닌]|않|없|모르|어렵|[인는]지|죄송"
)
_RULING_OUT = r"eliminate|exclude|rules? out|ruled out|reject"
_OF_ANOTHER_OPTION = re.compile(
    rf"(?i)\b(?:(?:wrong|incorrect|tempting|unlikely|least likely|another|other|{_RULING_OUT})"
    r"(?: answer| option| choice)?) ?\Z|\b(?:wrong|incorrect|tempting|another|other) (?:answer|option|choice)\b"
)
# What stands right before or after some words, if the sentence denies them or offers them among others.
_QUALIFIED_BEFORE = re.compile(
    rf"(?:\b(?:or|either|than|at least|at most|except|unlike|(?:anything|everything) but|instead of|{_RULING_OUT})"
    r"|또는|혹은|[<>≤≥≠]) ?(?:an? |the )?\Z"
)
_QUALIFIED_AFTER = re.compile(r"\A(?:,? or\b| is (?:wrong|incorrect|unlikely)| ?(?:또는|혹은|보다))")
_LINE_LABEL = re.compile(r"^[ *(-]{0,6}(?:Option )?([A-Z])[.):]", re.MULTILINE)
_SECOND_PICK = re.compile(
    r"[\W_]{0,8}[A-Z][\W_]{0,8}(?:,|\b(?:[Oo]r|and)\b|또는|혹은|아니면|이?나|(?=\([A-Z]\)))"
    rf"(?: maybe| perhaps| possibly)?[ *]{{0,4}}{_LABEL}(?! [a-z])"
)
_LONE_LABEL = re.compile(r"\s{0,4}(?:[Oo]r (?:maybe |perhaps )?)?\(?([A-Z])\)?\.?(?:\n|\Z)")
_SET_VERDICT = re.compile(
    rf"{_STATED}|(?i:(?:answers|options|choices)(?: are| ?:|[\"'] ?:)|^(?:final )?answers?(?=\n))", re.MULTILINE
)
_BETWEEN_LABELS = re.compile(r"(?i:\b(?:and|both|options?|choices?)\b)|[\s,;&+、.()\[\]{}\"'*-]|[와과및和]|입니다|번")
_AFTER_LABELS = re.compile(
    r" (?:are (?:both |all )?(?:correct|right|true)|because|since)\b|(?<=[A-Z)])\. (?=[A-Z][a-z])"
)
_LONGEST_VERDICT = 400


class Pick(NamedTuple):
    options: tuple[int, ...]  # from 0; several for an answer such as "A and C"
    places: tuple[int, ...] = ()  # where the answer has the label of a single pick


def _normalised(text: str) -> str:
    """NFKC, except that 10³ does not become 103."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", _EXPONENT.sub(r"^\g<0>", text)).replace("−", "-")


def comparable(text: str) -> str:
    """The same for texts that differ in case, spaces, a last full stop or the spelling of a number."""
    plain = " ".join(_normalised(text).casefold().split()).removesuffix(".").strip("$ ")
    if plain[-1:].isdigit() and _NUMBER.fullmatch(plain):
        return f"{Decimal(re.sub('[, ]', '', plain)).normalize() + 0:f}"
    # "1 2" is not 12, and "1, 234" is not 1,234.
    return _BETWEEN_DIGITS.sub(lambda gap: gap[1] or "_", plain).replace(" ", "")


def without_markup(text: str) -> str:
    r"""The text as it reads once LaTeX, Markdown and HTML are rendered. Every kind of box becomes \boxed{}."""
    closings: list[str] = []

    def brace(found: re.Match[str]) -> str:
        if found[0] == "}":
            return closings.pop() if closings else "}"
        if found[0] in ("\\{", "\\}"):
            return found[0][1]
        is_box = found["command"] in ("boxed", "fbox", "framebox")
        closings.append("" if found["command"] and not is_box else "}")
        return "\\boxed{" if is_box else "" if found["command"] else "{"

    text = _BRACE.sub(brace, _normalised(text).replace("\\\\text", "\\text"))
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return text.strip()


@functools.cache
def _patterns(labels: str) -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    label = f"[{labels}]"
    joint = r"(?:, and |, or | and | or | ?[,&/] ?|[와과] )"
    picked = rf"(?P<labels>{label}(?:\)?{joint}\(?{label}(?![A-Za-z0-9]|[.,]\d| (?!and |or )[a-z])){{0,25}})"
    punctuation = r"(?!(?<=I), (?!because|since)[a-z])[.:,](?!\d|[A-Z]\.)"  # not as in 2.5, D.C. or "I, too"
    # A label that runs on into a word or a sentence is the article A, the pronoun I, a number or a function: A(x).
    gap = r" - |[ \t]{0,4}(?:\n|\Z|<|\((?![nstxyz]\)))"
    ended = rf"(?:번|입니다|이다)?(?:{_CLOSING}(?:{punctuation}|{gap})|[)\]}}]|(?<=[①-⑳]))"
    goes_on = rf"{_CLOSING} (?:is (?:the )?(?:correct|right|answer)|because|since|as)\b|[가이] 정답|번"
    return (
        re.compile(rf"{_OPENING}(?P<labels>(?ai:{label})|{label}{{2,26}}){_CLOSING}\.?\s{{0,6}}"),
        re.compile(rf"{_OPENING}{_CALLED}\(?{picked}(?:{ended}|{goes_on})"),
        re.compile(rf"(?:{_STATED}):?{_OPENING}{_CALLED}\(?{picked}(?:{ended}|{goes_on})"),
    )


def find_pick(answer: str, labels: str, options: Sequence[str]) -> Pick | None:
    """`labels` has one character per option. A label counts before an option's text, and a later verdict before one."""
    alone, opening, stated = _patterns(labels)
    bare = alone.fullmatch(answer)
    if bare and len(bare["labels"]) == 1:
        return _by_label([bare], labels)
    texts = [comparable(option) for option in options]
    if (visible := comparable(answer)) in texts:
        return Pick((texts.index(visible),))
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
    visible = answer.casefold()
    texts = [option.casefold().strip().removesuffix(".") for option in options]
    held = {text for text in texts if (len(text) > 1 or text.isdigit()) and _holds_words(visible, text)}
    longest = max(held, key=len, default=None)
    if longest is None or any(_holds_words(visible.replace(longest, " "), text) for text in held):
        return None
    return Pick((texts.index(longest),))


def _holds_words(text: str, words: str) -> bool:
    return _around(text, words) is not None


def _around(text: str, words: str) -> tuple[str, str] | None:
    """The text on either side of their first occurrence as whole words. Korean particles may follow them."""
    start = text.find(words) if words else -1
    while start >= 0:
        end = start + len(words)
        before, after = text[max(start - 3, 0) : start], text[end : end + 5]
        runs_on = re.match(r"[a-z0-9]|[.,]\d", after) or re.search(r"(\w|\d[.,])\Z", before)
        # A number may be part of a longer one: -5, 1/5, 10^5, 5 000, 5:30.
        if words[0].isdigit():
            runs_on = runs_on or re.search(r"(?:[-/^√]|\^\{|\d[: ]|(?<!\w)\.)\Z", before)
        if words[-1].isdigit():
            runs_on = runs_on or re.match(r"[-/:]\d|\^| \d", after)
        if not runs_on and not (words in ("no", "none") and re.match(r" (?!it\b|i\b)\w", after)):  # "no idea"
            return text[:start], text[end:]
        start = text.find(words, start + 1)
    return None


def asserts(text: str, words: str) -> bool:
    """Whether the text holds these words, in a clause that neither denies them nor offers them as one of several."""
    if not (around := _around(text.casefold(), words.casefold())):
        return False
    before, after = around[0][-_LONGEST_VERDICT:], around[1][:_LONGEST_VERDICT]
    if _QUALIFIED_BEFORE.search(before) or _QUALIFIED_AFTER.search(after) or _is_in_doubt(before):
        return False
    return not _DOUBT.search(re.split(r"[.,;!\n]|\b(?:and|but|because|since|with|that|which)\b", after)[0])


def read_choice(reply: str, options: Sequence[str]) -> int | None:
    """The one option, lettered from A, that a model's reply ends up with; None rather than a guess."""
    options = [without_markup(option) for option in options[: len(string.ascii_uppercase)]]
    picks = {pick for answer in _answers(reply) for pick in _picks(answer, options)}
    return picks.pop() if len(picks) == 1 else None


def read_choices(reply: str, options: Sequence[str]) -> frozenset[int]:
    """The options that a reply ends up with, where several may be right. "A or C" picks none."""
    options = [without_markup(option) for option in options[: len(string.ascii_uppercase)]]
    picks = {_pick_set(answer, options) for answer in _answers(reply)}
    return picks.pop() if len(picks) == 1 else frozenset()


def _answers(reply: str) -> list[str]:
    visible = _outside_thinking(_normalised(reply))
    return [without_markup(answer) for answer in _TAGGED.findall(visible) or [visible]]


def _pick_set(answer: str, options: Sequence[str]) -> frozenset[int]:
    verdicts = list(_SET_VERDICT.finditer(answer))
    if verdicts and _is_in_doubt(answer[: verdicts[-1].start()][-_LONGEST_VERDICT:]):
        return frozenset()
    # Each pick may have a box of its own.
    while len(verdicts) > 1 and verdicts[-1][0] == verdicts[-2][0] == "\\boxed":
        verdicts.pop()
    stated = answer[verdicts[-1].end() :].replace("\\boxed", "").lstrip(": \n") if verdicts else answer
    passages = [stated, stated.partition("\n\n")[0], stated.partition("\n")[0]] if verdicts else [answer]
    for passage in (*passages, answer.rpartition("\n\n")[2]):
        if labels := _only_labels(passage, options):
            return labels
    picks = _picks(answer, options)
    return frozenset(picks if len(picks) == 1 else ())


def _only_labels(passage: str, options: Sequence[str]) -> frozenset[int]:
    """The options of a passage that is nothing but their labels, each perhaps with its text."""
    labels = string.ascii_uppercase[: len(options)]
    if comparable(passage) in map(comparable, options):
        return frozenset()
    passage = passage[: _LONGEST_VERDICT + sum(map(len, options))]
    for label, option in zip(labels, options, strict=True):
        passage = re.sub(rf"(?<=\b{label})[.):]? (?i:{re.escape(option.removesuffix('.'))})(?!\w)", "", passage)
    passage = _AFTER_LABELS.split(passage)[0]
    letters = _BETWEEN_LABELS.sub("", passage)
    if re.fullmatch(r"[a-z](?:, ?[a-z]){1,25}\.?", passage):
        letters = letters.upper()
    are_labels = set(letters) <= set(labels) and len(set(letters)) == len(letters)
    return frozenset(map(labels.index, letters) if are_labels else ())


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
    boxed: set[int] = set()
    for verdict in reversed(list(_VERDICT.finditer(answer))):
        before = answer[max(verdict.start() - _LONGEST_VERDICT, 0) : verdict.start()]
        after = answer[verdict.end() : verdict.end() + _LONGEST_VERDICT].lstrip("* \n")
        by_text = not verdict[0].lower().startswith(("option", "choice"))  # "this option is better than red"
        is_box, sentence = verdict[0].startswith("\\boxed"), _SENTENCE_END.split(after)[0]
        if _is_in_doubt(before) or (boxed and not is_box):
            continue
        # An earlier box that holds no label is a step of the working.
        picks = _named(sentence.partition("}")[0] if boxed else sentence, options, by_text and not boxed)
        if is_box and picks:
            boxed |= picks
        elif picks:
            following = _LONE_LABEL.match(after, len(sentence))
            return picks | _named(following[1], options) if following else picks
        elif by_text and not boxed and _NO_OPTION.match(sentence):
            return set()
    return boxed or _unstated(answer, options)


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
    clause = re.split(r"[.,;!?\n]|\b(?:but|so)\b|지만|므로|니까", before)[-1]
    return bool(_DOUBT.search(clause) or _OF_ANOTHER_OPTION.search(clause))


def _named(sentence: str, options: Sequence[str], by_text: bool = True) -> set[int]:
    if not comparable(sentence):
        return set()
    labels = string.ascii_uppercase[: len(options)]
    texts = [comparable(option) for option in options]
    labelled = re.fullmatch(r"\{?\(?([A-Z])(?:[.):]{1,2} ?| )(.+?)\}?\.?", sentence)
    if labelled and comparable(sentence) not in texts:
        meant = {index for index, text in enumerate(texts) if text == comparable(labelled[2])}
        if (index := string.ascii_uppercase.index(labelled[1])) in meant:
            return {index}
        if meant and sentence[labelled.end(1)] != " ":  # one option's label with another's text
            return meant | {index}
    pick = find_pick(sentence, labels, options)
    if pick is None or len(pick.options) > 1:
        return set(pick.options if pick else ())
    text = options[pick.options[0]].strip().removesuffix(".")
    besides = re.sub(re.escape(text), "", sentence, count=1, flags=re.IGNORECASE) if len(text) > 1 else sentence
    if pick.places:
        if pick.places[0] > len("**(Option "):  # a verdict further on, which has been weighed already
            return set()
        if _SECOND_PICK.match(besides) or _CALLED_WRONG.match(besides) or _goes_down_the_list(sentence, options):
            return set(range(len(options)))
        return set(pick.options)
    is_whole = comparable(sentence) in texts
    if not by_text or _DOUBT.search(besides) or not (is_whole or asserts(sentence, text)):
        return set()
    return {index for index, other in enumerate(texts) if other == comparable(text)} | set(pick.options)


def _goes_down_the_list(sentence: str, options: Sequence[str]) -> bool:
    """As "A: no, B: yes" does, unless the options themselves read like that."""
    return bool(re.match(r"A([.:)]) .{1,200}[ ,;]B\1 ", sentence)) and not re.search(r"\bB[.:)]", options[0])
