"""Reads full-width characters, typographic dashes, odd spaces and escapes plainly, so patterns need one spelling."""

import html
from bisect import bisect_right
from collections.abc import Callable
from urllib.parse import unquote

from jori.tasks.data.pii.rule import any_of, compiled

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


DASHES = "\u058a\u05be\u1806\u2010\u2011\u2012\u2013\u2014\u2015\u2043\u2212\u2500\u2501\u2e3a\u2e3b\u30fc\ufe58\ufe63"
HANGUL_DASH = "\u3161"  # The vowel ㅡ, typed in place of a hyphen.
SPACES = "\u00a0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
DOTS = "\u00b7\u2024\u2027\u2219\u30fb\u318d"
INVISIBLE = "\u00ad\u200b\u200c\u200d\u2060\ufeff"

ASCII_FOR = {
    **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},
    **dict.fromkeys(DASHES + HANGUL_DASH, "-"),
    **dict.fromkeys(SPACES, " "),
    **dict.fromkeys(DOTS, "."),
    **dict.fromkeys(INVISIBLE, ""),
}
FOLDABLE = f"[{''.join(ASCII_FOR)}]|{ESCAPE}"

# Folding costs two more passes, so it waits for a sign that it may matter.
ODD_SEPARATOR = f"[{DASHES}{HANGUL_DASH}{SPACES}{DOTS}{INVISIBLE}－．／（）＋]"
NEEDS_FOLDING = (
    rf"[０-９＠]|＊＊|{ODD_SEPARATOR} ?[\d*][\d*xX●○]{{2}}|공 ?{ODD_SEPARATOR}|\d[{DASHES}－] ?\r?\n|．[a-z\d]"
    rf"|[{INVISIBLE}][\d@]|[시군구로길동리][{SPACES}][가-힣\d]|{HIDES_A_VALUE}"
)


def fold(text: bytes) -> tuple[bytes, Callable[[int], int]]:
    """The folded text, and a function from its offsets to the original's."""
    folded = bytearray()
    folded_ends, original_ends = [0], [0]
    for match in compiled(FOLDABLE).finditer(text):
        start, end = match.span()
        written = text[start:end].decode()
        plain = ASCII_FOR.get(written)
        if plain is None:
            plain = unescaped(written)
            # Letters and digits are coded in runs or not at all: "5%750412" is a percentage and a number.
            is_alone = start != original_ends[-1] and text[end : end + 1] != b"%"
            if written[0] == "%" and plain.isascii() and plain.isalnum() and is_alone:
                continue
        folded += text[original_ends[-1] : start]
        folded += ASCII_FOR.get(plain, plain).encode()
        folded_ends.append(len(folded))
        original_ends.append(end)
    folded += text[original_ends[-1] :]

    def original_offset(offset: int) -> int:
        index = bisect_right(folded_ends, offset) - 1
        return original_ends[index] + offset - folded_ends[index]

    return bytes(folded), original_offset
