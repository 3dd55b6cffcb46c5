"""The fastText scorer of educational value: training one, and scoring with one."""

import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import fasttext
import numpy as np
import xxhash

from jori.tasks.recipes.pdf.scorer_file import SCORE_OF_LABEL, load_scorer
from jori.tasks.recipes.pdf.scorer_labels import Labelled, read_labels
from jori.tasks.recipes.pdf.scorer_text import TERMS_MARK, plain_line, terms_line

__all__ = ["Labelled", "Training", "check_scorer", "read_labels", "score_texts", "train_scorer"]

_HELD_OUT_SHARE = 0.2
_MAX_CHANCE = 0.05
# Learning takes a number of updates rather than of passes, so few rows get many passes.
_UPDATES, _MIN_EPOCHS, _MAX_EPOCHS = 40_000, 10, 100


class Training(NamedTuple):
    model: bytes | None  # None unless it beats the guess
    trained_on: int
    held_out: int
    agreement: float  # the share of held-out rows whose label is the model's likeliest; 0 if none could be trained
    commonest_agreement: float  # the same for always guessing the training part's commonest label


def train_scorer(rows: Sequence[Labelled]) -> Training:
    """Train on four fifths and test on the rest. The same rows give the same bytes, in whatever order they come."""
    training, held_out = _split(rows)
    if not held_out:
        return Training(None, len(training), 0, 0.0, 0.0)
    counts = Counter(row.score for row in training)
    commonest = max(sorted(counts), key=counts.__getitem__)
    guessed = [row.score == commonest for row in held_out]
    with tempfile.TemporaryDirectory(prefix="jori") as scratch:
        model = _fit(training, Path(scratch, "rows.txt"))
        agreed = [model is not None and _likeliest(model, row.text) == row.score for row in held_out]
        content = None
        if model is not None and _beats_luck(held_out, agreed, guessed):
            model.save_model(f"{scratch}/model.bin")
            content = Path(scratch, "model.bin").read_bytes()
    return Training(content, len(training), len(held_out), sum(agreed) / len(held_out), sum(guessed) / len(held_out))


def check_scorer(path: str) -> None:
    """Raise UserError unless the file is a fastText classifier whose labels are among __label__0 to __label__5."""
    load_scorer(path)


def score_texts(path: str, texts: Sequence[str]) -> list[float]:
    """The probability-weighted mean label of each text. The top label alone would miss most rare high scores."""
    model = load_scorer(path)
    line_of = terms_line if model.get_word_id(TERMS_MARK) >= 0 else plain_line
    return [_mean_label(model, line_of(text)) for text in texts]


def _mean_label(model: Any, line: str) -> float:
    labels, chances = model.predict(line, k=-1)
    if not labels:  # the model knows none of the words
        return 0.0
    # One-versus-all probabilities do not add up to 1, so they serve as weights.
    return float(np.average([SCORE_OF_LABEL[label] for label in labels], weights=chances))


def _likeliest(model: Any, text: str) -> int:
    (label,), _ = model.predict(terms_line(text))
    return SCORE_OF_LABEL[label]


def _shuffled_place(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))


def _split(rows: Sequence[Labelled]) -> tuple[list[Labelled], list[Labelled]]:
    sizes = Counter(row.group for row in rows)
    room, held = round(len(rows) * _HELD_OUT_SHARE), set()
    for group in sorted(sizes, key=_shuffled_place):
        if sizes[group] <= room:
            held.add(group)
            room -= sizes[group]
    # fastText reads its file in order, so this is also the shuffle.
    ordered = sorted(rows, key=lambda row: _shuffled_place(f"{row.score} {row.group} {row.text}"))
    return [row for row in ordered if row.group not in held], [row for row in ordered if row.group in held]


def _fit(rows: Sequence[Labelled], file: Path) -> Any | None:
    with file.open("w", encoding="utf-8") as lines:
        lines.writelines(f"__label__{row.score} {terms_line(row.text)}\n" for row in rows)
    try:
        return fasttext.train_supervised(
            str(file),
            dim=8,
            lr=1.0,
            epoch=min(max(_UPDATES // len(rows), _MIN_EPOCHS), _MAX_EPOCHS),
            minCount=max(min(3, len(rows)), len(rows) // 1000),  # bounds the vocabulary, which is the model's size
            thread=1,  # several would race, and give other bytes each time
            verbose=0,
        )
    except RuntimeError as error:
        if "NaN" not in str(error):
            raise
        return None


def _beats_luck(held_out: Sequence[Labelled], agreed: Sequence[bool], guessed: Sequence[bool]) -> bool:
    """A one-sided sign test. Each group has one vote, since the chunks of a document are right or wrong together."""
    leads: Counter[str] = Counter()
    for row, model_right, guess_right in zip(held_out, agreed, guessed, strict=True):
        leads[row.group] += model_right - guess_right
    wins, losses = sum(lead > 0 for lead in leads.values()), sum(lead < 0 for lead in leads.values())
    return leads.total() > 0 and _chance_of_heads(wins, wins + losses) <= _MAX_CHANCE


def _chance_of_heads(at_least: int, tosses: int) -> float:
    log_orders = math.lgamma(tosses + 1) - tosses * math.log(2)
    return sum(
        math.exp(log_orders - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1))
        for heads in range(at_least, tosses + 1)
    )
