"""Reads full-width characters, typographic dashes, odd spaces and escapes plainly, so shapes need one spelling."""

from bisect import bisect_right
from collections.abc import Callable

from jori.tasks.pii.escapes import ESCAPE, HIDES_A_VALUE, unescaped
from jori.tasks.pii.rule import compiled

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
