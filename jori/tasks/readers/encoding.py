"""Sources are UTF-8. Anything else is named, never guessed at."""

import codecs

from jori.tasks.readers.records import BadRow

_SAMPLE_BYTES = 1 << 16
_WITHIN_A_CHARACTER = bytes(range(0x30, 0x100))


def is_utf8(content: bytes) -> bool:
    """A last character that was cut in two does not count against it; the NULs of UTF-16 do."""
    try:
        codecs.utf_8_decode(content, "strict", False)
    except UnicodeDecodeError:
        return False
    return b"\0" not in content[:4]


def decoded(content: bytes, what: str) -> str:
    if not is_utf8(content):
        raise BadRow("not_utf8", f"The {what} {other_encoding(content)}")
    return content.decode("utf-8-sig", "replace")


def other_encoding(content: bytes) -> str:
    """The end of a sentence that begins with the file's name."""
    import charset_normalizer

    # A sample that ends in mid-character would fit no encoding.
    sample = content[:_SAMPLE_BYTES]
    if b"\0" in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        sample, likely = sample[: len(sample) // 4 * 4], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    else:
        sample, likely = sample.rstrip(_WITHIN_A_CHARACTER) or sample, ["cp949", "cp932", "gb18030", "cp1252"]
    guess = charset_normalizer.from_bytes(sample, cp_isolation=likely, preemptive_behaviour=False).best()
    name = guess.encoding.upper().replace("_", "-").replace("CP949", "CP949 (EUC-KR)") if guess else "binary data"
    return f"is not UTF-8: it looks like {name}. Save it as UTF-8."
