"""Finds the words by which a text shows that its writer read a caption or boxes, which the student will not see.

These patterns cost nothing, and aim at precision. A model reads the traces that pass them, for leaks in other words.
"""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    """English ones match whole words, since a texture is no text. Korean words carry particles."""
    bounded = (pattern if re.search("[가-힣]", pattern) else rf"(?<!\w)(?:{pattern})(?!\w)" for pattern in patterns)
    return re.compile("|".join(bounded), re.IGNORECASE)


_NUMBER = r"\d{1,5}(?:\.\d{1,6})?"
_FRACTION = r"(?<![\d.$€£₩])0\.\d{2,6}(?!\d| ?(?:%|[kcm]?[glm]\b|lbs?\b|oz\b|미터|리터))"
_BOX = _any_of(
    rf"[\[(] ?{_NUMBER}(?:, ?{_NUMBER}){{3}} ?[\])]|[\[(] ?0?\.\d{{1,6}}, ?0?\.\d{{1,6}} ?[\])]",
    r"[xy][12]? ?(?:[=≈]|from|is|of) ?0?\.\d+|0\.\d{1,3}(?: to | ?[-–~] ?)0\.\d+|[xy][ -](?:values?|coordinates?)",
    r"bounding[ -]?box(?:es)?|b-?box(?:es)?|(?:given|provided|marked|highlighted) (?:box|region|position|location)",
    r"(?:its|their) box(?:es)? (?:spans?|covers?|starts?|overlaps?|extends?)|box for the \w+ (?:spans|overlaps)",
    r"[a-z]+_\d{1,2}|detected (?:objects?|items?)|detections?",
    r"바운딩|경계 ?(?:상자|박스)|(?:주어진|표시된|제공된) (?:상자|박스|영역)|[xy] ?(?:값|좌표)|위치 ?값|검출된|탐지된",
)
_BOX_UNLESS_WRITTEN = _any_of(_FRACTION, r"coordinates(?! (?:\w+ly |well )?with)", "좌표(?!평면|축)")

_TOLD = "stated|specified|described|mentioned"
_TELLS = "states?|specif(?:y|ies)|describes?|mentions?|says?|notes?|lists?|talks about|speaks of|refers to"
_ADVERB = r"(?:(?:also|only|just|explicitly|clearly|specifically|actually|never|does|did|doesn't|does not|not) )*"
_CAPTION = _any_of(
    r"(?:the|this|that|my|image|scene|text|given|provided|original|initial|dense) (?:description|caption)s?",
    rf"(?:image|photo|picture|scene|details) {_ADVERB}(?:states?|specif(?:y|ies)|describes?|mentions?|notes?|{_TOLD})",
    rf"(?:user|writer|author) {_ADVERB}(?:said|gave|provided|wrote|told|included|noted|characterizes|{_TELLS}|{_TOLD})",
    r"(?:i am|i'm|i was|we are|we're|i've been|i have been) (?:told|given)|all i have is|what i got",
    r"(?:object|given|provided) (?:list|tags?|information|details|text)",
    r"(?:information|details|text) (?:provided|given)",
    r"list of objects|(?:image|scene) summary|write-up|the prompt|the passage|mental (?:image|picture)",
    r"(?:can(?:no|')t|do(?:n't| not)|unable to) (?:actually |really )?(?:see|view) the (?:image|picture|photo)",
    r"without (?:seeing )?the (?:actual )?(?:image|picture|photo)|(?:is|are) said to|supposedly",
    r"(?:i'm|i am) (?:not )?supposed to|(?:not|without|avoid) referencing|re-?read(?:ing)? the (?:image|scene|details)",
    r"캡션|설명(?:문|글|에|을|대로|되어|된| 속)|묘사(?:에|되|된)|서술(?:에|되|된)|(?:객체|사물|물체) ?목록|장면 ?요약",
    r"(?:주어진|제공된|알려 ?준) (?:정보|목록|내용|텍스트|글)|사용자가 (?:알려|말|적|제공)",
    r"(?:직접|실제로) 볼 수(?:는|가)? 없",
    r"(?:보는|보고 있는) 것처럼 말",
)
# A sign can say, mention or list things too.
_CAPTION_UNLESS_WRITTEN = _any_of(
    rf"{_TOLD}|describes|mentions?|descriptions?|annotations?|(?:the text|it) {_ADVERB}(?:{_TELLS}|indicates)",
    r"(?:according to|in|from) the text|listed|label(?:l)?ed as|tagged as|the (?:phrase|wording|word used)",
    r"(?:first|second|last) (?:sentence|paragraph)|no \w+(?: \w+)? is given",
    r"언급|명시|(?<![가-힣])(?:글|텍스트|지문)에(?:는|서| 따르면)|(?:첫|마지막) (?:문장|문단)|라는 표현|라고만 되어",
)
_WRITING = _any_of(
    r"signs?|signboard|(?:white|black|chalk|bill)?board|poster|placard|plaque|banner|screen|page|menu|label|sticker",
    r"price|display|printed|written|handwritten|writing|letters?|lettering|words|reads?|subtitles?|meme|logo",
    r"글자|글씨|문구|간판|표지|칠판|화면|포스터|메뉴|안내|가격|자막|적[힌혀]|쓰[인여]",
)
_ASKS_ABOUT_WRITING = _any_of(
    r"text|words?|letters?|written|writing|says?|reads?|printed|caption|price", "글자|글씨|문구|적[힌혀]|쓰[인여]|가격"
)
# The same words, said of the question, its options, the thinking so far or a text in the image.
_OPTION = r"(?:the |this |that |each )?(?:question|options?|choices?|answers?)(?: \(?[A-D]\)?)?|(?-i:\(?[A-D]\)|[A-D])"
_INNOCENT = _any_of(
    r"(?:best|better|correctly|accurately|which|that) (?:describes|described)",
    r"(?:best|accurate|closest|fitting) description",
    rf"(?:{_OPTION}|I|we|I'd|I would) {_ADVERB}(?:{_TELLS}|{_TOLD})",
    rf"(?:(?:the|this|that) )?(?:{_TOLD}|listed|description|wording) "
    rf"(?:(?:in|of|by|for|among) (?:{_OPTION})|earlier|before)",
    r"(?:be|best|better) described as|(?:not to|worth) mention(?:ing)?",
    r"(?:options?|choices?) (?:are )?(?:listed|mentioned|labell?ed)",
    r"(?:match(?:es|ing)?|fits?|fitting) (?:this|that) description|question: it \w+",
    r"(?:the )?(?:caption|description)s? (?:printed|written|under|below|beneath|mounted|at the (?:top|bottom))",
    r"(?:문제|질문|보기|선택지|앞|[A-D]\)?)(?:에서|서|에|가|이|는|의) (?:언급|묘사|설명|명시)[가-힣]*",
    r"설명(?:으로|한 것|을 하|을 듣)",
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


def leak_in(text: str, question: str = "") -> str | None:
    """The reason for which `text` is rejected. Without a `question`, the text is itself a question."""
    text = _INNOCENT.sub(" ", text.replace("’", "'"))
    if _BOX.search(text):
        return "mentions_box"
    if _CAPTION.search(text):
        return "mentions_caption"
    if _ASKS_ABOUT_WRITING.search(question or text):
        return None
    previous = ""
    for sentence in _SENTENCE_END.split(text):
        if not _WRITING.search(f"{previous} {sentence}"):
            if any(found[0] not in question for found in _BOX_UNLESS_WRITTEN.finditer(sentence)):
                return "mentions_box"
            if _CAPTION_UNLESS_WRITTEN.search(sentence):
                return "mentions_caption"
        previous = sentence
    return None
