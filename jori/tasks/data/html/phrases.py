"""Lines that sites put into an article's own markup, where only their words give them away."""

import re

# A line that is nothing else.
_LABEL = re.compile(
    r"""\W*(?:
        advert(?:isement|ising)?s?|ads?|sponsored(?:\ links|\ content)?|anzeige|werbung|publicidade?|publicité
        |pubblicità|reklama|advertentie|реклама|광고|반응형|广告|廣告|広告|スポンサー(?:ド)?リンク
        |(?:728|320|300|336|250)x(?:50|90|100|250|280)
        |(?:story|article)\ continues\ below(?:\ advertisement)?|continue\ reading(?:\ below)?|read\ more
        |(?:like\ )?loading|like\ this|share\ this(?:\ \w+)?|공유하기|分享到
    )\W*""",
    re.IGNORECASE | re.VERBOSE,
)
_BREADCRUMBS = re.compile(r"[^>»›＞]{1,30}(?:\s[>»›＞]\s[^>»›＞]{1,30}){2}")
# The start of a line that links to another article, or of the heading over such links.
_POINTER = re.compile(
    r"""\W*(?:
        (?:related(?:\ \w+)?|read(?:\ more|\ also|\ next)?|also\ read|see\ also|more|lesen\ sie\ auch|auch\ interessant
        |(?:à\ )?lire\ aussi|lee\ también|leia\ também|leggi\ anche|czytaj\ (?:także|też)|читайте\ также|baca\ juga)\ ?:
        |mehr\ zum\ thema|you\ (?:may|might)\ also\ like|관련\ ?기사|相关(?:阅读|文章|新闻|推荐)|延伸閱讀|関連記事
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# Within one of an article's last lines.
_NOTICE = re.compile(
    r"^\W*(?:copyright\ ?(?:[©ⓒ(:]|\d{4})|[©ⓒ])|all rights reserved"
    r"|무단\s?(?:전재|복제)|저작권자|责任编辑|責任編輯|版权声明|版权所有|無断転載",
    re.IGNORECASE,
)
# Likewise, if the line has a link.
_APPEAL = re.compile(
    r"\bsubscribe\b|newsletter|\bsign up\b|\bfollow\b.{0,60}(?:\bon\b|@)|\bon twitter\W*(?:at\b|@|$)|abonnieren|abonnez"
    r"|suscr[ií]bete|s[ií]guenos|folge[nt]? (?:sie )?uns|подписывайтесь|구독하|구독해|欢迎订阅|フォローして",
    re.IGNORECASE,
)


def is_furniture(line: str, linked: float, is_near_end: bool) -> bool:
    """`linked` is the share of the line that is links."""
    return bool(
        _LABEL.fullmatch(line)
        or (linked > 1 / 3 and _BREADCRUMBS.match(line))
        or ((linked or is_near_end) and _POINTER.match(line))
        or (is_near_end and (_NOTICE.search(line) or (linked and _APPEAL.search(line))))
    )
