"""A page's bytes as UTF-8, whatever charset it has and however it names it."""

import codecs
import re

from jori.tasks.data.readers.records import decoded, is_utf8

_DECLARED = re.compile(rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_DECLARED_WITHIN = 1 << 15
# Browsers read these as their supersets, and pages rely on it (https://encoding.spec.whatwg.org/#names-and-labels).
_SUPERSETS = {"euc_kr": "cp949", "shift_jis": "cp932", "gb2312": "gb18030", "gbk": "gb18030", "big5": "big5hkscs"}
_SUPERSETS |= {"ascii": "cp1252", "iso8859-1": "cp1252", "iso8859-9": "cp1254", "tis-620": "cp874"}
_ALIASES = {"cp31j": "cp932", "iso-8859-8-i": "iso8859-8"}
# Text that is read in one of these by mistake has less than this share of the script.
_RECOGNIZED = (("cp949", "[가-힣]", 0.85), ("cp932", "[ぁ-ヶ]", 0.3), ("euc_jp", "[ぁ-ヶ]", 0.3))
_FEWEST_LETTERS = 16
_MAX_DAMAGE = 0.01  # of the bytes beyond ASCII
_STRAY_BYTES = 4
_ASCII = bytes(range(128))


def looks_like_utf8(content: bytes) -> bool:
    return is_utf8(content) and not (b"\x1b" in content and content.isascii())  # ISO-2022 has only ASCII's bytes


def as_utf8(content: bytes, served: str | None) -> bytes:
    """For a page that does not look like UTF-8. Its own declaration comes before the charset that it was served in."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace").encode()
    declared = _DECLARED.search(content[:_DECLARED_WITHIN])
    names = [name for label in (declared and declared[1].decode(), served) if label and (name := _codec(label))]
    beyond_ascii = len(content.translate(None, _ASCII))
    # Servers and editors say Latin-1 by default, and any bytes fit it.
    for name in [name for name in names if name != "cp1252"] + ["utf-8"] * (beyond_ascii > 0):
        if text := _decode(content, name, beyond_ascii):
            return text.removeprefix("\ufeff").encode()
    for name, script, share in _RECOGNIZED:
        if text := _decode(content, name, beyond_ascii):
            letters = re.findall(r"[^\W\x00-\x7f]", text)
            if len(re.findall(script, text)) >= max(share * len(letters), _FEWEST_LETTERS):
                return text.encode()
    return (("cp1252" in names and _decode(content, "cp1252", beyond_ascii)) or decoded(content, "post")).encode()


def _codec(label: str) -> str | None:
    label = label.lower().removeprefix("x-").replace("windows-", "cp")
    try:
        name = codecs.lookup(_ALIASES.get(label, label)).name
    except (LookupError, ValueError):
        return None
    return None if name.startswith(("utf", "unicode", "raw", "punycode")) else _SUPERSETS.get(name, name)


def _decode(content: bytes, name: str, beyond_ascii: int) -> str | None:
    """A server that cuts a teaser short may cut a character in two, and a widget may be in another charset."""
    try:
        text = content.decode(name, "replace")
    except (LookupError, ValueError):  # Python has codecs that are no charsets
        return None
    allowed = max(_MAX_DAMAGE * beyond_ascii, min(_STRAY_BYTES, beyond_ascii // 10))
    return text if text.count("\ufffd") <= allowed and "\0" not in text[:4] else None
