"""The recipe's rules, in the order in which they are applied."""

from operator import attrgetter

from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.engine.rules import Rule

STAGES = ("read", "language", "repetition", "quality", "sentences", "lines", "images", "dedup", "pii")

# A rule's signal is named like its setting, and where no reason is given, the reason is too.
_TEXT_RULES = {
    "language.min_score": "other_language",
    "repetition.max_duplicate_paragraphs": None,
    "repetition.max_duplicate_paragraph_chars": None,
    "repetition.max_duplicate_lines": None,
    "repetition.max_duplicate_line_chars": None,
    **{f"repetition.max_top_{n}gram": None for n in (2, 3, 4)},
    **{f"repetition.max_duplicate_{n}grams": None for n in range(5, 11)},
    "quality.min_words": "too_few_words",
    "quality.max_words": "too_many_words",
    "quality.min_mean_word_length": "short_words",
    "quality.max_mean_word_length": "long_words",
    "quality.max_hash_marks": None,
    "quality.max_ellipses": None,
    "quality.min_alphabetic_share": "too_few_letters",
    "quality.min_stop_words": "too_few_stop_words",
    "sentences.max_lorem_ipsum": None,
    "sentences.min_sentences": "too_few_sentences",
    "lines.max_bullet_lines": None,
    "lines.max_ellipsis_lines": None,
    "lines.min_stopped_lines": "too_few_full_stops",
    "lines.max_short_lines": None,
    "lines.max_repeated_chars": None,
    "lines.max_line_breaks": None,
}


def text_rules(settings: InterleavedSettings) -> list[Rule]:
    rules = []
    for setting, reason in _TEXT_RULES.items():
        signal = "language_score" if setting == "language.min_score" else setting.partition("_")[2]
        rules.append(Rule(setting, signal, reason or signal, attrgetter(setting)(settings)))
    return rules


def all_rules(settings: InterleavedSettings) -> list[Rule]:
    images = Rule("images.min_images", "usable_images", "too_few_images", settings.images.min_images)
    return [*text_rules(settings), images]
