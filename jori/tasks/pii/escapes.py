"""Characters written as HTML entities, %XX or backslash escapes, once or twice over."""

import html
from urllib.parse import unquote

from jori.tasks.pii.rule import any_of

HEX = "[0-9a-fA-F]"
ENTITY_NAME = any_of("""
    nbsp ensp emsp thinsp shy zwj zwnj hyphen dash ndash mdash minus middot period commat lowbar plus ast sol lpar rpar
""")
AMPERSAND, PERCENT, BACKSLASH = "&(?:amp;)?", "%(?:25)?", r"\\{1,4}"
ENTITY = rf"{AMPERSAND}(?:#\d{{1,7}}|#[xX]{HEX}{{1,6}}|{ENTITY_NAME});"
CONTINUATION = f"{PERCENT}[89abAB]{HEX}"
# One whole character of UTF-8.
PERCENT_CODED = (
    f"{PERCENT}(?:0[9aAdD]|[2-7]{HEX}|[cdCD]{HEX}{CONTINUATION}|[eE]{HEX}(?:{CONTINUATION}){{2}}"
    f"|[fF][0-4](?:{CONTINUATION}){{3}})"
)
BACKSLASHED = f"{BACKSLASH}(?:[nrt]|u{HEX}{{4}}|x[2-7]{HEX})"
ESCAPE = f"(?:{ENTITY}|{PERCENT_CODED}|{BACKSLASHED})"

CODED_DIGIT_OR_AT = (
    rf"{AMPERSAND}(?:#0{{0,5}}(?:4[89]|5[0-7]|64)|#[xX]0{{0,4}}(?:3\d|40)|commat);"
    rf"|\\(?:u00|x)(?:3\d|40)|{PERCENT}40|%3\d%3\d"
)
# Hangul as JSON or HTML writes it, or 로, 길 or 동 in a URL, before a number.
CODED_STREET = (
    rf"(?:\\u[a-dA-D]{HEX}{{3}}|&#\d{{5}};|&#x{HEX}{{4}};|(?i:%EB%A1%9C|%EA%B8%B8|%EB%8F%99))(?: |%20)?\d"
    r"|[시군구로길동리](?:&nbsp;|&#160;|%20)[가-힣\d]"
)
# Links and code are full of escapes, so only one that touches a long number or an e-mail address counts.
HIDES_A_VALUE = rf"{ESCAPE}(?: ?\d\d[-.\d]|[\w.+-]*@)|@[\w.-]*{ESCAPE}|{CODED_DIGIT_OR_AT}|{CODED_STREET}"

CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def unescaped(escape: str) -> str:
    if escape.startswith("&"):
        return html.unescape(escape.replace("&amp;", "&"))
    if escape.startswith("%"):
        return unquote(escape if escape == "%25" else escape.replace("%25", "%"))
    code = escape.lstrip("\\")
    # Half of a surrogate pair has no UTF-8.
    return CONTROLS.get(code) or chr(int(code[1:], 16)).encode(errors="replace").decode()
