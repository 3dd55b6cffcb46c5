"""Sources are UTF-8. Anything else is named, never guessed at."""

import codecs


def is_utf8(content: bytes) -> bool:
    """A last character that was cut in two does not count against it; the NULs of UTF-16 do."""
    try:
        codecs.utf_8_decode(content, "strict", False)
    except UnicodeDecodeError:
        return False
    return b"\0" not in content[:4]


def other_encoding(sample: bytes) -> str:
    """The end of a sentence that begins with the file's name."""
    import charset_normalizer

    likely = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp949", "cp932", "gb18030", "cp1252"]
    guess = charset_normalizer.from_bytes(sample, cp_isolation=likely).best()
    name = guess.encoding.upper().replace("_", "-").replace("CP949", "CP949 (EUC-KR)") if guess else "binary data"
    return f"is not UTF-8: it looks like {name}. Save it as UTF-8."
