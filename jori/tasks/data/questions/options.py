"""What the options of a question mean for one another, and the changes that leave them true."""

import itertools
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from fractions import Fraction
from random import Random
from typing import NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.questions.choices import comparable
from jori.tasks.data.questions.question import Choices


class Kind(Enum):
    PLAIN = auto()
    NONE = auto()  # no other option is right
    UNKNOWN = auto()  # "cannot be determined"
    ALL = auto()  # "all of the above", "both"
    LETTERS = auto()  # "A and B"
    VAGUE = auto()  # "neither" or "other", which may speak of the options or of the picture


_LISTED = r"(?:the |these )?(?:above|other|given|provided|listed|following|previous)?"
_THINGS = r"(?:choices?|options?|answers?|statements?)?(?: provided| given| listed| above)?"
_RIGHT = r"(?: (?:is|are) (?:correct|right|true|valid)[a-z ]{0,12})?"
_KINDS = {
    Kind.NONE: rf"none of (?:these|{_LISTED} ?{_THINGS}){_RIGHT}|no (?:correct|right) (?:answer|option|choice)"
    r"|none (?:is|are) (?:correct|right|true)"
    r"|(?:(?:위의? ?)?(?:보기|선택지)? ?(?:중|중에|에|중에는|에는) )?"
    r"(?:정답|답|해당 ?(?:사항)?)[이은]? ?없(?:음|다|습니다)"
    r"|(?:위의? ?)?(?:보기|선택지) ?(?:중|중에|에|중에는|에는) 없(?:음|다|습니다)",
    Kind.UNKNOWN: r"(?:it |this |the answer )?(?:can ?not|can't|unable to|impossible to) (?:be )?"
    r"(?:determine|tell|answer).{0,60}|unknown|unanswerable|not sure"
    r"|(?:there is )?(?:not enough|insufficient) (?:information|data).{0,40}"
    r"|(?:i )?(?:don't|do not) know.{0,40}|.{0,20}(?:알|판단할|답할|확인할) 수 없.{1,3}|정보가? 부족.{0,4}",
    Kind.ALL: rf"(?:all|both|any|either)(?: of (?:them|these|{_LISTED} ?{_THINGS})| (?:the )?above)?{_RIGHT}"
    r"|(?:위의? ?)?(?:보기|선택지)? ?(?:모두|전부|둘 ?다)(?: ?(?:정답|맞|옳|해당).{0,4})?|위의? 모든 .{1,6}"
    r"|(?:all|both|any) (?:of )?(?:the )?(?:above|[a-z]{2,12} above).{0,40}"
    r"|all (?:of )?(?:the |these )?(?:[a-z]{2,12} )?(?:choices|options|answers|statements).{0,40}"
    r"|(?:위의?|이상의?|상기) .{0,8}(?:모두|전부).{0,8}",
    Kind.VAGUE: r"(?:none|neither)(?: of .{1,30}| one| image| picture)?|others?|something else|nothing|not applicable"
    r"|maybe|possibly|n/a|없(?:음|다|습니다)|기타|(?:둘 ?다|모두|어느 .{1,3}도) (?:아[니님닙]|틀|없).{0,4}",
}
_KIND = re.compile("|".join(f"(?P<{kind.name}>{pattern})" for kind, pattern in _KINDS.items()))
_ABOVE = re.compile(r"(?i)above|previous|위")
_LABEL = r"[A-Za-z1-9①-⑩가나다라마]"
_ONLY_LETTERS = re.compile(
    rf"(?i:both |only |either |neither |all of |options? |choices? |보기 ){{0,2}}\(?{_LABEL}\)?번?"
    rf"(?:(?:,? (?:and|n?or) | ?[,&+/] ?|[와과] | 및 | 또는 )\(?{_LABEL}\)?번?){{1,9}}"
    r"(?i: only| (?:are|is) (?:both |all )?(?:correct|right|true)| 모두.{0,6}| 둘 다)?\.?"
)
_LONE_LABEL = re.compile(r"(?<![A-Za-z\d가-힣'])(?:[A-Za-z1-9](?![A-Za-z\d'])|[가나다라마](?![가-힣]))|[①-⑩]")
_CALLED_AN_OPTION = re.compile(
    rf"(?:(?i:options?|choices?|same as|보기|선택지) ?\(?{_LABEL}|\b(?i:answer|choose|select|pick)(?: with)? \(?[A-H])"
    r"(?![A-Za-z\d가-힣])"
)
_NUMBER = re.compile(r"(-?\d{1,15}(?:\.\d{1,15}|/[1-9]\d{0,14})?)\.?")
_BY_PLACE = re.compile(
    r"(?i)(?:first|second|third|fourth|last|previous) (?:two )?(?:option|choice)|(?:째|마지막) (?:보기|선택지)"
)


class Option(NamedTuple):
    text: str
    images: Sequence[int]  # those of its marks, from 0 in the conversation
    kind: Kind
    place: int | None = None  # its index in the source's list


class Menu(NamedTuple):
    """A question's options, with what must not change about them."""

    options: Sequence[Option]
    right: int
    named: frozenset[int]  # something refers to these, so they stay
    pinned: bool  # no option may get another label
    counted: bool  # the question lists the labels, so their number stays
    room: bool  # there is a label for one more

    def of_kind(self, kind: Kind) -> list[Option]:
        return [option for option in self.options if option.kind is kind]

    @property
    def spare(self) -> list[Option]:
        """The wrong options that the question can do without."""
        free = (option for option in self.options if option.place != self.right and option.place not in self.named)
        spare = [option for option in free if option.kind in (Kind.PLAIN, Kind.LETTERS)]
        if self.pinned:  # so a "none" in their place could not be moved out from under "all of the above"
            covered = max(
                (option.place or 0 for option in self.of_kind(Kind.ALL) if _ABOVE.search(option.text)), default=0
            )
            spare = [option for option in spare if (option.place or 0) >= covered]
        # "Both" and "all of the above" need two others.
        return spare if len(self.of_kind(Kind.PLAIN)) > (2 if self.of_kind(Kind.ALL) else 1) else []

    @property
    def can_shorten(self) -> bool:
        return len(self.options) > 2 and not self.pinned and not self.counted and bool(self.spare)

    @property
    def can_offer_none(self) -> bool:
        return bool(
            self.of_kind(Kind.NONE) or (len(self.options) > 2 and self.spare) or (self.room and not self.counted)
        )


def kind_of(text: str) -> Kind:
    found = _KIND.fullmatch(text.strip(" .").replace("’", "'").lower())
    return Kind[found.lastgroup] if found and found.lastgroup else Kind.PLAIN


def labels_in(text: str, labels: str) -> set[int]:
    """Errs towards taking a lone letter for a label, which only leaves the options as they are."""
    return {labels.index(label) for label in _LONE_LABEL.findall(text) if label in labels}


def read_menu(stem: str, choices: Choices, first_image: int, images_are_named: bool) -> Menu:
    """`first_image` is that of the first mark in the options."""
    labels = choices.alphabet[: len(choices.options)]
    options: list[Option] = []
    named: set[int] = set()
    for place, text in enumerate(choices.options):
        kind, marks = kind_of(text), text.count(IMAGE_MARK)
        referenced = (
            labels_in(text, labels) if _ONLY_LETTERS.fullmatch(text) or _CALLED_AN_OPTION.search(text) else set()
        )
        if not referenced and _ONLY_LETTERS.fullmatch(text):  # "(a) and (b)", under labels that jori wrote as capitals
            referenced = labels_in(text, labels.swapcase())
        # "A and B" among "B and C" and "A and C" names things in the picture, not options.
        if referenced and not any(_ONLY_LETTERS.fullmatch(choices.options[other]) for other in referenced):
            kind, named = Kind.LETTERS, named | referenced
        options.append(Option(text, range(first_image, first_image + marks), kind, place))
        first_image += marks

    around = f"{stem}\n{choices.tail}"
    counted = bool(re.search(_every_label(labels), around))
    if _CALLED_AN_OPTION.search(around) and not counted:
        named |= labels_in(around, labels)
    if _BY_PLACE.search("\n".join([around, *choices.options])):
        named |= set(range(len(options)))
    if images_are_named:
        named |= {place for place, option in enumerate(options) if option.images}
    # "A. Image A, B. Image B" would still be true in another order, but absurd.
    echoes = all(option.text[-2:].strip() == label for option, label in zip(options[:2], labels, strict=False))
    # In mid-list, "all of the above" may mean just those.
    splits = any(
        option.kind is Kind.ALL and _ABOVE.search(option.text) and following.kind is Kind.PLAIN
        for option, following in itertools.pairwise(options)
    )
    room = len(options) < len(choices.alphabet)
    return Menu(options, choices.right, frozenset(named), bool(named) or echoes or splits, counted, room)


def _every_label(labels: str) -> str:
    """As in "A, B, C or D" and "A-D"."""
    listed = r"\W{1,5}(?:(?:or|and|또는)\W{1,3})?".join(labels)
    return rf"(?<![A-Za-z\d])(?:{listed}|{labels[0]} ?(?:[-–~]|to) ?{labels[-1]})(?![A-Za-z\d])"


def also_naming(menu: Menu, named: Collection[int]) -> Menu:
    return menu._replace(named=menu.named | set(named), pinned=menu.pinned or bool(named))


def equal_to_right(menu: Menu, hashes: Sequence[str]) -> list[Option]:
    """The right option, and any other that says or shows the same."""

    def meaning(option: Option) -> tuple[str, ...]:
        number = _NUMBER.fullmatch(option.text)  # 0.5 is 1/2
        return str(Fraction(number[1])) if number else comparable(option.text), *(
            hashes[image] for image in option.images
        )

    right = meaning(menu.options[menu.right])
    return [option for option in menu.options if meaning(option) == right]


def without(options: Sequence[Option], unwanted: Sequence[Option]) -> list[Option]:
    return [option for option in options if option not in unwanted]


def offering_none(menu: Menu, phrase: str, rng: Random) -> list[Option]:
    """In place of a wrong option, so that their number tells nothing. A list of two gets a third."""
    if menu.of_kind(Kind.NONE):
        return list(menu.options)
    none = Option(phrase, (), Kind.NONE)
    if len(menu.options) > 2 and menu.spare:
        replaced = rng.choice(menu.spare)
        return [none if option is replaced else option for option in menu.options]
    place = len(menu.options) if menu.pinned else rng.randint(0, len(menu.options))
    return [*menu.options[:place], none, *menu.options[place:]]


def arranged(options: Sequence[Option], menu: Menu, shuffle: bool, rng: Random) -> list[Option]:
    """Options that speak of those above them go last, and "all of the above" never covers a "none"."""
    if menu.pinned or (not shuffle and list(options) == list(menu.options)):
        return list(options)
    above = {option.kind for option in options if option.kind is not Kind.PLAIN and _ABOVE.search(option.text)}

    def rank(option: Option) -> int:
        if option.kind is Kind.PLAIN or not (option.kind in above or Kind.ALL in above):
            return 0
        return 1 if option.kind is Kind.ALL else 2

    return sorted(rng.sample(options, len(options)) if shuffle else options, key=rank)
