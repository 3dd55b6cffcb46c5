"""Which prompts and which scorer suit a text: the Korean ones, the English ones, or neither.

Scripts are counted, and a few small words tell English from its neighbours. fastText's language model would need Numba,
and is unsure of a table of figures.
"""

import re
from collections import Counter

from jori.tasks.data.text.normal import nfc

_SAMPLE_CHARACTERS = 32_000
_SAMPLE_PIECES = 32
# A Hangul syllable, a kana or a Han character says as much as this many letters of an alphabet.
_SYLLABLE_WEIGHT = 2.5
# Korean documents quote much English, and English ones little Korean.
_MIN_SYLLABLE_SHARE = 0.15
_MIN_HANGUL_AMONG_HAN = 0.1
_MIN_MARKED_LETTER_SHARE = 0.05
_MIN_FOREIGN_WORDS = 2
_MIN_FOREIGN_WORD_SHARE = 0.04

_NOT_PROSE = re.compile(
    r"</?[a-z][^<>\n]{0,200}>|https?://[!-~]+|\]\([^()\s]{0,300}\)|&[a-z]{2,8};|\\[a-zA-Z]+|\$[^$\n가-힣]{1,200}\$"
)
_HANGUL = re.compile("[가-힣]+")
_KANA = re.compile("[ぁ-ゖァ-ヺ]+")
_HAN = re.compile("[\u3400-\u9fff]+")
_LATIN = re.compile("[a-zß-öø-ɏḀ-ỿ]{2,}")  # a lone letter is a symbol
_OTHER_ALPHABET = re.compile("[\u0370-\u10ff\u1200-\u18af]{2,}")
_MARKED_LETTER = re.compile("[ß-öø-ɏḀ-ỿ]")


def _words(*languages: str) -> frozenset[str]:
    return frozenset(" ".join(languages).split())


_ENGLISH_WORDS = _words("the of and to is that for with are this from by be it was not or which you we have at on")
# None of these is common in English prose or as an abbreviation.
_FOREIGN_WORDS = _words(
    "le les des du une est dans pour que qui sur avec pas sont aux cette nous vous la de",  # French
    "der die das und ist nicht ein eine von zu mit den dem für auf sich werden wird im",  # German
    "el sus pero una por para con es se como más não uma dos em são",  # Spanish and Portuguese
    "il di che della delle sono gli nel",  # Italian
    "het een van zijn niet voor och att är og til på ikke",  # Dutch and Scandinavian
    "yang dan untuk dengan ini dari bir için ile się nie jest że na",  # Indonesian, Turkish and Polish
)


def language_of(text: str) -> str:
    """One of ko, en and other, for the Markdown of a page or a document. A text without letters is en."""
    prose = _NOT_PROSE.sub(" ", nfc(_sample(text))).lower()
    hangul, kana, han, other = (_letters(script, prose) for script in (_HANGUL, _KANA, _HAN, _OTHER_ALPHABET))
    words = _LATIN.findall(prose)
    latin = sum(map(len, words))
    syllables = (hangul + kana + han) * _SYLLABLE_WEIGHT
    if syllables > _MIN_SYLLABLE_SHARE * (syllables + latin + other):
        if hangul > kana and hangul >= _MIN_HANGUL_AMONG_HAN * (hangul + han):
            return "ko"
        if syllables > latin / 2:
            return "other"
    return "other" if other > latin / 2 or _is_foreign(words) else "en"


def _sample(text: str) -> str:
    """Pieces from all over a long text, whose abstract or references may be in another language."""
    if len(text) <= _SAMPLE_CHARACTERS:
        return text
    starts = range(0, len(text), len(text) // _SAMPLE_PIECES)
    return "\n".join(text[start : start + _SAMPLE_CHARACTERS // _SAMPLE_PIECES] for start in starts)


def _letters(script: re.Pattern[str], text: str) -> int:
    return sum(map(len, script.findall(text)))


def _is_foreign(words: list[str]) -> bool:
    """Words in Latin letters are English unless they show otherwise."""
    counts = Counter(words)
    english = sum(counts[word] for word in _ENGLISH_WORDS)
    foreign = [counts[word] for word in _FOREIGN_WORDS if word in counts]
    if len(foreign) >= _MIN_FOREIGN_WORDS and sum(foreign) > max(english, _MIN_FOREIGN_WORD_SHARE * len(words)):
        return True
    letters = "".join(words)
    marked = _letters(_MARKED_LETTER, letters)
    return marked > max(english + 2, _MIN_MARKED_LETTER_SHARE * len(letters))
