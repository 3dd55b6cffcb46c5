"""The tails of Korean words: particles, endings and suffixes, as a lookup table for the tokeniser.

A word is a stem followed by tails in a fixed order of roles (개발자-들-에게-는, 사용-하-였-다), so they can be
peeled off from the right without a dictionary of stems.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

FIRST_SYLLABLE, SYLLABLES = 0xAC00, 11172
SYLLABLE_BITS = 14  # so a key holds a tail of up to four syllables
SLOT_BITS = 13
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# Roles, as bits, from the end of the word inwards. A link joins a verb to an auxiliary: 만들-어-보-자.
TOPIC, CASE, ENDING, NOMINAL, TENSE, AUXILIARY, LINK, VERB, SUFFIX = (1 << bit for bit in range(9))
ANY_ROLE = (1 << 9) - 1
LAST_IN_WORD = ANY_ROLE & ~AUXILIARY
FUSED = 1 << 9  # shares its first syllable with what precedes it: 합니다 is 하 + ㅂ니다
ENDS_SENTENCE = 1 << 10
WHOLE = 1 << 11  # a function word that only looks as if it had a tail
LONG_STEM = 1 << 12  # one syllable before it is seldom a word of its own: 위하다, 작성

MAY_PRECEDE = {
    TOPIC: CASE | NOMINAL | TENSE | AUXILIARY | VERB | SUFFIX,
    CASE: NOMINAL | TENSE | SUFFIX,
    ENDING: TENSE | AUXILIARY | VERB,
    NOMINAL: TENSE | AUXILIARY | VERB,
    TENSE: AUXILIARY | VERB,
    AUXILIARY: LINK,
    LINK: VERB,
    VERB: SUFFIX,
}

_PLAIN = {
    TOPIC: "은 는 도 만 까지 부터 마다 조차 마저 밖에 뿐 이나 나 이란 대로",
    CASE: (
        "엔 에선 이 가 을 를 의 에 에서 으로 로 과 와 에게 께서 한테 보다 처럼 만큼 로부터 으로부터"
        " 로써 으로써 로서 으로서 랑 이랑"
    ),
    ENDING: (
        "다 고 게 지 면 지만 라 도록 며 는데 은데 다면 는지 거나 다고 라고 므로 으므로 으면"
        " 어서 아서 어야 아야 어도 아도 면서 으면서 려면 으려면 으며 라면 니 으니 니까 으니까 려고"
        " 더라도 던 다는 라는 려는 든지 다가 구나 잖아 고자 을수록 수록 을까 을지 라서 라도 는가"
    ),
    NOMINAL: "기 음",
    TENSE: "었 았 였 겠",
    TENSE | LONG_STEM: "시 신 실 십",
    AUXILIARY: "주 준 줄 줍 줬 줘 보 본 볼 봅 봤 봐 진 질 집 졌 져 두 놓",
    LINK: "어 아 여",
    VERB: "이 입",
    VERB | LONG_STEM: "하 되 시키 스럽 합 한 할 함 해 했 됩 된 될 됨 돼 됐 인",
    SUFFIX: "들 님 째 씩",
    SUFFIX | LONG_STEM: "적 성 화",
    WHOLE: (
        "한 모든 다른 같이 많이 없이 또는 또한 그리고 그러나 하지만 그러면 그래도 바로 서로 따로"
        " 주로 새로 가지 그대로 제대로 실제로 아마도 거의 다만 게다가 물론 무엇 누가 사이 정도 경우"
        " 결과 효과 여기 거기"
    ),
}
_FINAL = "습니다 습니까 는다 세요 십시오 어요 아요 에요 예요 네요 나요 군요 지요 죠 을까요 까요 거든요 는데요 더라고요"
_FUSED = {
    ENDING: (
        "한 할 된 될 인 진 질 운 른 큰 볼 본 준 쓸 낸 낼 킨 킬 린 릴 온 올 든 닌 해서"
        " 해야 해도 돼서 돼야 져서 워서 봐야 줘야 한데 인데 한지 인지 할지 될지 한다면 된다면"
        " 한다고 된다고 한다는 된다는 해서는 해서도"
    ),
    NOMINAL: "함 됨 긴",
    LINK: "해 돼 려 워 켜",
}
_FUSED_FINAL = "해요 돼요 봐요 줘요 할까요 될까요 인가요 인데요 할게요"
_NIEUN, _BIEUP, _SSANGSIOT = 4, 17, 20  # final consonants ㄴ, ㅂ and ㅆ, by their number in a syllable's code


class Tails(NamedTuple):
    keys: np.ndarray  # open addressing; a key packs a tail's syllables, last one first
    traits: np.ndarray  # the roles and marks of each key
    longest: np.ndarray  # by last syllable, the longest tail that ends in it
    may_precede: np.ndarray  # by a set of roles, the roles allowed before the outermost of them


def _closed_by(consonant: int) -> list[str]:
    return [chr(FIRST_SYLLABLE + index) for index in range(consonant, SYLLABLES, 28)]


def _forms() -> Iterator[tuple[str, int]]:
    for role, forms in _PLAIN.items():
        yield from ((form, role) for form in forms.split())
    yield from ((form, ENDING | ENDS_SENTENCE) for form in _FINAL.split())
    for role, forms in _FUSED.items():
        yield from ((form, role | FUSED) for form in forms.split())
    yield from ((stem + "자", ENDING | FUSED) for stem in "하보")
    fused_final = _FUSED_FINAL.split()
    fused_final += [s + rest for s in _closed_by(_BIEUP) if s != "습" for rest in ("니다", "니까", "시다")]
    fused_final += [s + "다" for s in _closed_by(_NIEUN) if s != "는"]
    yield from ((form, ENDING | FUSED | ENDS_SENTENCE) for form in fused_final)
    yield from ((s, TENSE | FUSED) for s in _closed_by(_SSANGSIOT) if s not in "있었았였겠")


@functools.cache
def tails() -> Tails:
    keys = np.zeros(1 << SLOT_BITS, np.uint64)
    traits = np.zeros(1 << SLOT_BITS, np.int32)
    longest = np.zeros(SYLLABLES, np.uint8)
    for form, trait in _forms():
        key = 0
        for syllable in reversed(form):
            key = key << SYLLABLE_BITS | ord(syllable) - FIRST_SYLLABLE + 1
        slot = key * int(MULTIPLIER) % 2**64 >> 64 - SLOT_BITS
        while keys[slot] not in (0, key):
            slot = (slot + 1) % len(keys)
        keys[slot] = key
        traits[slot] |= trait
        last = ord(form[-1]) - FIRST_SYLLABLE
        longest[last] = max(longest[last], len(form))
    may_precede = np.array([MAY_PRECEDE.get(roles & -roles, 0) for roles in range(ANY_ROLE + 1)], np.int32)
    return Tails(keys, traits, longest, may_precede)


def _one_of(*forms: str) -> str:
    return f"(?:{'|'.join(dict.fromkeys(' '.join(forms).split()))})"


_PARTICLE = _one_of(
    _PLAIN[TOPIC], _PLAIN[CASE], "께 한테서 에게서 같이 같은 이든 든 이든지 든지 이라도 라도 란 야 이야 요"
)
_PREDICATE = _one_of(_PLAIN[VERB], _PLAIN[VERB | LONG_STEM], "일 임 였 시켜 시켰 시킨 당하 당한 당해 당했 스러운")
_VERB_TAIL = _one_of(
    *(_PLAIN[role] for role in (ENDING, NOMINAL, TENSE, TENSE | LONG_STEM, AUXILIARY, LINK)),
    _FINAL,
    "니다 니까 서 데 자",
)
_AFTER_A_VOWEL = "(?:다|라고|라는|라면|라서|예요|죠|네요)"  # where the copula is dropped
_NOUN_TAIL = (
    f"(?:들|님|적)?(?:들)?{_PARTICLE}{{0,3}}(?:{_AFTER_A_VOWEL}|{_PREDICATE}(?:{_VERB_TAIL}|{_PARTICLE}){{0,4}})?"
)
# After a vowel, 일, 인 and 임 end far more loanwords than they are the copula: 애자일, 디자인, 게임.
_NEED_A_CONSONANT = "(?:이(?!다|라|었|고|며)|은|을|과|으로|일|인|임)"
_NEED_A_VOWEL = f"(?:가|는|를|와|나|랑|야|{_AFTER_A_VOWEL})"


@functools.lru_cache(1 << 12)
def is_tail(last_syllable: str, rest: str) -> bool:
    """Whether `rest` only inflects a noun that ends in this syllable: 카지노-에서는 and 도박-했다, but not 사-과."""
    ends_in_consonant = (ord(last_syllable) - FIRST_SYLLABLE) % 28 != 0
    misfit = re.match(_NEED_A_VOWEL if ends_in_consonant else _NEED_A_CONSONANT, rest)
    return not misfit and bool(re.fullmatch(_NOUN_TAIL, rest))
