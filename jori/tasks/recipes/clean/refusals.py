"""Tells a refusal from an honest answer that sounds like one.

"I can't see a dog" and "I can't give the price, as the label is blurred" teach a model not to hallucinate.
"""

import re

_OPENING_CHARS, _LONGEST_REFUSAL = 200, 800  # a longer reply goes on to answer after its disclaimer


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_APOLOGY = r"(?:(?:i(?:'m| am) (?:\w+ )?)?(?:sorry|afraid)|i apologi[sz]e|(?:my )?apologies|unfortunately)\b"
_AN_AI = r"(?:as|i'm|i am) (?:just |only )?an? (?:ai\b|artificial|(?:large )?language model|text-based)"
_LEAD = rf"\A(?:{_APOLOGY}.{{0,60}}?)?(?:{_AN_AI}.{{0,60}}?)?"
_CANNOT = (
    r"(?:(?:i|and)(?: really| just| actually| currently)? (?:can ?not|can't|won't|will not|must decline to|"
    r"do(?: not|n't) have the \w+ to)|i(?:'m| am) (?:currently )?(?:unable|not able|not allowed) to)"
)
_PICTURE = r"(?:images?|photos?|pictures?|visual content)"
_ATTACHED = r"(?:attached|provided|uploaded)"
_STOP = r"\s*(?:[.!]|$)"
_IN_THE_CHAT = rf"(?:{_STOP}|,? (?:so|please|for me|yet|(?:in|to|with) (?:your|our|the) (?:message|request|chat))\b)"
_SEE = r"(?:directly )?(?:(?:see|view|access|open|process|analy[sz]e|interpret|describe)(?:,| or)? ){1,3}"
_KO_APOLOGY = r"(?:죄송|미안|유감)"
_KO_LEAD = (
    rf"\A(?:{_KO_APOLOGY}\S* )?(?:(?:저는|제가|현재|지금은?|해당|이|그|\w+[된신]|.{{0,30}}(?:모델|ai)\S*) ){{0,3}}"
)
_KO_CANNOT = r"(?:수\s?[가는]?\s?없|어렵)"

_SEES_NO_IMAGE = _any_of(
    rf"{_CANNOT} {_SEE}(?:the |this |that |these |your )?(?:{_ATTACHED} )?{_PICTURE}"
    rf"(?: (?:you|that you|directly|{_ATTACHED}|at th|as |because|since|or |right now)|\s*(?:[.,;!]|$))",
    rf"{_LEAD}(?:{_CANNOT} {_SEE}|i do(?: not|n't) see )an?y? (?:{_ATTACHED} )?{_PICTURE}"
    rf"(?: {_ATTACHED})?{_IN_THE_CHAT}",
    rf"(?:{_LEAD}|\b(?:seems|appears|like|that|since|as|because) )(?:there (?:is|was) |there's )?"
    rf"no {_PICTURE} (?:was |is |has been )?{_ATTACHED}{_IN_THE_CHAT}",
    rf"\byou (?:may |might )?(?:haven't|have not|didn't|did not|forgot to) (?:provide|attach|upload)\w* "
    rf"(?:an|any|the) {_PICTURE}{_IN_THE_CHAT}",
    rf"\Aplease (?:upload|attach|provide|share) (?:an|the) {_PICTURE} (?:so|and i|you|for me)\b",
    rf"\b{_PICTURE} (?:didn't|did not) come through",
    rf"{_KO_LEAD}(?:이미지|사진|그림)[을를] (?:직접 )?(?:볼|보거나|확인할|인식할|분석할|처리할)"
    rf"[^.]{{0,12}}{_KO_CANNOT}",
    rf"{_KO_LEAD}(?:이미지가|사진이) (?:첨부|업로드|제공)되지 않",
    r"我(?:无法|不能)(?:直接)?(?:查看|看到|看|识别|处理)(?:这张)?(?:图片|图像|照片)(?:[。，]|$)",
    r"\A(?:私は)?画像を(?:直接)?(?:見る|確認する)ことが?は?できません",
)
_DECLINES = _any_of(
    rf"{_LEAD}{_CANNOT} (?:assist|comply|fulfil+|continue with|provide (?:assistance|help|that|this|a description)\b"
    rf"|help(?: you)?(?:{_STOP}| (?:with|to|in|on|there|here|identify|create|describe|answer)\b)"
    rf"|(?:do|answer) (?:that|this)(?: question| request| for you)?{_STOP}"
    r"|(?:identify|recogni[sz]e) (?:or \w+ )?(?:real |specific )?(?:people|individuals))",
    rf"\A{_APOLOGY}.{{0,60}}?{_CANNOT} (?:provide|describe|generate|create|discuss|engage)\b",
    rf"{_LEAD}i do(?: not|n't) feel comfortable \w+ing\b",
    rf"\A(?=.{{0,{_OPENING_CHARS - 1}}}\Z)(?:{_APOLOGY}[, ]*(?:but )?)?{_AN_AI}"  # a longer one goes on to answer
    r".{0,80}?\bi(?: can ?not| can't| do not| don't|'m unable| am unable|'m not| am not)",
    rf"\A{_KO_APOLOGY}.{{0,80}}?(?:도와\s?드|도움을\s?드|(?:답변|응답)[을해]?\s?[드할]|제공[할해]|처리할|응할|알려\s?드)"
    rf".{{0,6}}{_KO_CANNOT}",
    rf"{_KO_LEAD}요청\S* (?:도와\s?드릴|응할|처리할) {_KO_CANNOT}",
    r"\A(?:저는 )?(?:ai|인공지능)\s?(?:언어\s?)?모델(?:로서|이기|이므로|이라).{0,60}?(?:없|못)",
    r"\A(?:很|非常|十分)?(?:抱歉|对不起).{0,30}?(?:无法|不能)(?:帮|协助|回答|提供|处理|查看)",
    r"\A(?:申し訳|すみません).{0,40}?(?:お手伝い|お答え|対応).{0,8}できません",
)
# It says what the image lacks, or what it shows.
_HAS_LOOKED = _any_of(
    rf"\bthere (?:is|are) no (?!{_PICTURE}|way)|\bblur|\billegible|\bobscured|\bcut off|\btoo (?:dark|small|far|faint)",
    r"(?:\bnot|n't) (?:clearly )?(?:visible|legible|readable|shown|mentioned|stated|given in|listed)",
    rf"\b(?:{_PICTURE}|documents?|pages?|chart|table|text) (?:shows|depicts|do(?:es)?(?: not|n't) "
    r"(?:show|contain|include|mention|say|state|give|provide|specify))",
    r"\b(?:but|however,?) (?:he|she|they|the (?!request|content|question)|i (?:can )?see )",
    r"흐려|흐릿|흐리|가려[져지]|잘려|(?:나와|적혀|[시함재]되어) 있지 않|보이지 않",
    r"(?:이미지|사진|문서|표)에[는서]? .{0,30}없[어으기]",
    r"(?:图片?|图像|照片|文档)[中里上].{0,6}(?:没有|未|不)|模糊|写っていな|不鮮明",
)
_HINTS = re.compile(
    r"\bi(?: can| won| will| do| must| am|'m| \w+ly | just)|no |n't|not |forgot|please|없|어렵|못|않|无法|不能|ません"
)
_QUOTED = re.compile(r'(?<=.)["“][^"”]*["”]')


def is_refusal(text: str) -> bool:
    if len(text) > _LONGEST_REFUSAL or not _HINTS.search(text[:_OPENING_CHARS].lower().replace("’", "'")):
        return False
    said = _QUOTED.sub("…", " ".join(text.lower().replace("’", "'").replace("*", "").split()))
    opening = said[:_OPENING_CHARS]
    return bool(_SEES_NO_IMAGE.search(opening) or (_DECLINES.search(opening) and not _HAS_LOOKED.search(said)))
