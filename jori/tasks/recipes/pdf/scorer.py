"""The fastText scorer of educational value: its labels, its input, and loading, training and running it."""

import csv
import functools
import io
import itertools
import math
import mmap
import re
import shutil
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from jori.infra import storage
from jori.infra.errors import UserError, describe
from jori.infra.hashing import fingerprint
from jori.tasks.data.readers.records import is_utf8, other_encoding
from jori.tasks.data.text.normal import nfc

SCORES = range(6)
MAX_FILE_BYTES = 256 << 20
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_SCORE = re.compile(r"(?:__label__)?([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?)")


class Labelled(NamedTuple):
    text: str
    score: int  # 0 to 5
    group: str  # rows of one group never straddle the held-out split


class _Header(NamedTuple):
    delimiter: str
    row: int
    names: list[str]


def read_labels(path: str) -> list[Labelled]:
    """The rows of a UTF-8 CSV with the columns text and score (or label). Identical texts share a group."""
    content = _content(path)
    header = _find_header(path, content)
    text_at = _column(path, header, "text")
    score_at = _column(path, header, "score" if "score" in header.names else "label")
    labelled: list[Labelled] = []
    row = header.row
    try:
        for row, cells in itertools.islice(_rows(content, header.delimiter), header.row, None):
            if any(cell.strip() for cell in cells):
                labelled.append(_labelled(f"{path}, row {row}", cells, len(header.names), text_at, score_at))
    except csv.Error as error:
        raise UserError(
            f"{path}, row {row + 1}: a quoted field is not closed properly ({error}). "
            'The file may be cut short. Within a quoted field, write " as "".'
        ) from None
    if not labelled:
        raise UserError(f"{path} has a header and no rows.")
    return labelled


def _content(path: str) -> bytes:
    try:
        file = storage.stat(path)
        if file is None:
            raise UserError(f"There is no file of labels at {path}.")
        if file.size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for labels. Use a sample of it.")
        content = storage.read(path)
    except PermissionError as error:
        raise UserError(describe(error)) from None
    if not is_utf8(content):
        raise UserError(f"{path} {other_encoding(content)}")
    return content


def _rows(content: bytes, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Numbered as a spreadsheet shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace")
    return enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1)


def _find_header(path: str, content: bytes) -> _Header:
    """The header settles the delimiter, since texts are full of every candidate."""
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):  # quotes make no sense under the wrong delimiter
            for row, cells in itertools.islice(_rows(content, delimiter), _HEADER_WITHIN_ROWS):
                names = [cell.strip().lower() for cell in cells]
                if "text" in names and ("score" in names or "label" in names):
                    return _Header(delimiter, row, names)
    start = content[:400].decode("utf-8-sig", "ignore").strip()
    found = f"It begins with {start.splitlines()[0][:80]!r}." if start else "It is empty."
    raise UserError(f"{path} needs a header row with the columns text and score (or label). {found}")


def _column(path: str, header: _Header, name: str) -> int:
    if header.names.count(name) > 1:
        raise UserError(f"{path}, row {header.row}: more than one column is named {name}. Keep one.")
    return header.names.index(name)


def _labelled(where: str, cells: list[str], width: int, text_at: int, score_at: int) -> Labelled:
    if any(cell.strip() for cell in cells[width:]) or len(cells) <= max(text_at, score_at):
        raise UserError(
            f"{where}: the header has {width} fields and this row has {len(cells)}. "
            "A text that holds the delimiter or a line break needs double quotes around it."
        )
    text = nfc(cells[text_at].strip())
    if not text:
        raise UserError(f"{where}: the text is empty.")
    return Labelled(text, _score(where, cells[score_at].strip()), fingerprint(" ".join(text.lower().split())))


def _score(where: str, cell: str) -> int:
    if not cell:
        raise UserError(f"{where}: the score is empty. Give one from 0 to 5, or delete the row.")
    number = _SCORE.fullmatch(cell) if len(cell) < 40 else None
    # Regression models overshoot a little, so whatever rounds into the range counts.
    if not number or not -0.5 <= (value := float(number[1].replace(",", "."))) < 5.5:
        raise UserError(f"{where}: the score {cell[:40]!r} is not a number from 0 to 5.")
    return math.floor(value + 0.5)


# fastText reads a text as one line, through which no document can pass a label or an end-of-text mark.
# This begins every line of terms, so a model's vocabulary says which kind of line it was trained on.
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


SCORE_OF_LABEL = {f"__label__{score}": score for score in SCORES}
_MAGIC = struct.pack("<i", 793712314)
_NEWEST_VERSION = 12
_SUPERVISED = 3
_CENTROIDS = 256
_DOWNLOAD_BYTES = 32 << 20


def load_scorer(path: str) -> Any:
    """Raises UserError unless the file is a fastText classifier whose labels are among __label__0 to __label__5."""
    try:
        file = storage.stat(path)
        if file is None:
            raise UserError(f"There is no scorer file at {path}.")
        return _load(file)
    except PermissionError as error:
        raise UserError(describe(error)) from None


@functools.lru_cache(maxsize=2)  # one per language; a stock model can take gigabytes
def _load(file: storage.File) -> Any:
    if not storage.is_remote(file.path):
        return _load_checked(Path(file.path), file.path)
    with tempfile.NamedTemporaryFile(prefix="jori") as copy, storage.open_file(file) as source:
        shutil.copyfileobj(source, copy, _DOWNLOAD_BYTES)
        copy.flush()
        return _load_checked(Path(copy.name), file.path)


def _load_checked(local: Path, name: str) -> Any:
    """fastText trusts its input and dies on a file that was cut short, so the layout is checked first."""
    import fasttext

    with local.open("rb") as stream:
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise UserError(f"{name} is not a fastText model (.bin or .ftz).")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                labels = _labels_of_whole_classifier(content, name)
            except (struct.error, ValueError, OverflowError):
                raise UserError(f"{name} is a fastText model that is cut short or damaged. Copy it again.") from None
    if not labels or not set(labels) <= SCORE_OF_LABEL.keys():
        raise UserError(
            f"{name} is not an educational scorer: its labels must be among __label__0 to __label__5, "
            f"and it has {', '.join([label for label in labels if label not in SCORE_OF_LABEL][:3]) or 'none'}."
        )
    return fasttext.load_model(str(local))


def _labels_of_whole_classifier(content: mmap.mmap, name: str) -> list[str]:
    """Walks to the end of the model. Reading or seeking past the end of the file raises."""
    _, version, *arguments = _fields(content, "14id")
    if version > _NEWEST_VERSION:
        raise UserError(f"{name} was saved by a newer fastText, in format {version}.")
    if arguments[7] != _SUPERVISED:
        raise UserError(f"{name} holds fastText word vectors, not a classifier.")
    entries, words, _, _, kept_buckets = _fields(content, "3i2q")
    labels = []
    for entry in range(entries):
        start, end = content.tell(), content.find(b"\0")
        if end < 0:
            raise ValueError("the dictionary has no end")
        if entry >= words:
            labels.append(content[start:end].decode(errors="replace"))
        content.seek(end + struct.calcsize("<xqb"))
    _skip(content, 8 * max(kept_buckets, 0))
    (quantised,) = _fields(content, "?")
    _skip_matrix(content, quantised)
    (output_quantised,) = _fields(content, "?")
    _skip_matrix(content, quantised and output_quantised)
    return labels


def _skip_matrix(content: mmap.mmap, quantised: bool) -> None:
    if not quantised:
        rows, columns = _fields(content, "2q")
        _skip(content, 4 * rows * columns)
        return
    has_norms, rows, _, code_bytes = _fields(content, "?2qi")
    for size in (code_bytes, rows) if has_norms else (code_bytes,):
        _skip(content, size)
        width, *_ = _fields(content, "4i")
        _skip(content, 4 * width * _CENTROIDS)


def _fields(content: mmap.mmap, layout: str) -> tuple:
    return struct.unpack("<" + layout, content.read(struct.calcsize("<" + layout)))


def _skip(content: mmap.mmap, size: int) -> None:
    content.seek(content.tell() + size)


_HELD_OUT_SHARE = 0.2
_MAX_P_VALUE = 0.05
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
        if model is not None and _beats_the_guess(held_out, agreed, guessed):
            model.save_model(f"{scratch}/model.bin")
            content = Path(scratch, "model.bin").read_bytes()
    return Training(content, len(training), len(held_out), sum(agreed) / len(held_out), sum(guessed) / len(held_out))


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


def _shuffle_key(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))


def _split(rows: Sequence[Labelled]) -> tuple[list[Labelled], list[Labelled]]:
    sizes = Counter(row.group for row in rows)
    room, held = round(len(rows) * _HELD_OUT_SHARE), set()
    for group in sorted(sizes, key=_shuffle_key):
        if sizes[group] <= room:
            held.add(group)
            room -= sizes[group]
    # fastText reads its file in order, so this is also the shuffle.
    ordered = sorted(rows, key=lambda row: _shuffle_key(f"{row.score} {row.group} {row.text}"))
    return [row for row in ordered if row.group not in held], [row for row in ordered if row.group in held]


def _fit(rows: Sequence[Labelled], file: Path) -> Any | None:
    import fasttext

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


def _beats_the_guess(held_out: Sequence[Labelled], agreed: Sequence[bool], guessed: Sequence[bool]) -> bool:
    """A one-sided sign test. Each group has one vote, since the chunks of a document are right or wrong together."""
    leads: Counter[str] = Counter()
    for row, model_right, guess_right in zip(held_out, agreed, guessed, strict=True):
        leads[row.group] += model_right - guess_right
    wins, losses = sum(lead > 0 for lead in leads.values()), sum(lead < 0 for lead in leads.values())
    return leads.total() > 0 and _binomial_tail(wins, wins + losses) <= _MAX_P_VALUE


def _binomial_tail(at_least: int, trials: int) -> float:
    log_orders = math.lgamma(trials + 1) - trials * math.log(2)
    return sum(
        math.exp(log_orders - math.lgamma(successes + 1) - math.lgamma(trials - successes + 1))
        for successes in range(at_least, trials + 1)
    )
