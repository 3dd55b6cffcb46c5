"""A text as the one line that fastText reads. No document can pass a label or an end-of-text mark through."""

import re

from jori.tasks.data.text.normal import nfc

# Begins every line of terms, so a model's vocabulary says which kind of line it was trained on.
TERMS_MARK = "<jori-terms>"
_MAX_TERM_CHARACTERS = 32_000

_MARKUP = re.compile(
    r"</?(?:table|thead|tbody|t[dhr]|br|su[bp])\b[^<>]{0,200}>|&nbsp;|^ {0,3}#{1,6} |:?-{3,}:?|:-+:?|-+:(?= ?\|)"
    r"|[.·…=]{4,}|_{2,}|`{3,}|[|\0\ud800-\udfff]",
    re.MULTILINE,
)
_WORD = re.compile(r"([가-힣]+|[\u3400-\u9fff]+)|([^\W_가-힣\u3400-\u9fff]+)")


def plain_line(text: str) -> str:
    """For a stock model, which knows words with their case and punctuation, and no Markdown."""
    plain = _MARKUP.sub(" ", text.replace("**", "")).replace("</s>", " /s ")
    return " ".join(nfc(plain).split())


def terms_line(text: str) -> str:
    """For a model trained here: each word once, and the syllable pairs that Korean words share across particles.

    fastText averages its input, so in running text the frequent words drown the telling ones. These lines are learnt
    from fewer rows, and in a third of the time, than running text with fastText's own character n-grams.
    """
    terms = [TERMS_MARK]
    for syllables, word in dict.fromkeys(_WORD.findall(plain_line(text[:_MAX_TERM_CHARACTERS]).lower())):
        terms.append(syllables or word)
        terms += [syllables[at : at + 2] for at in range(len(syllables) - 1)]
    return " ".join(dict.fromkeys(terms))
