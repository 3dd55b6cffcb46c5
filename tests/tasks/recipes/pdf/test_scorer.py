import random
import re
import tempfile
import unicodedata

import fasttext
import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.recipes.pdf import scorer
from jori.tasks.recipes.pdf.scorer import Labelled, load_scorer, plain_line, read_labels, score_texts, train_scorer

TOPICS = {0: "할인 쿠폰 배송 특가", 2: "회의 일정 참석 안내", 5: "원리 증명 정리 실험"}
FILLER = "오늘 우리 내용 사람 문서 다음 모두 여기 자료 부분 시간 방법".split()


def text_about(rng, score, particles=("은", "을", "의")):
    words = rng.choices(TOPICS[score].split(), k=5) + rng.choices(FILLER, k=20)
    return " ".join(word + rng.choice(particles) for word in rng.sample(words, len(words)))


def rows_with_signal(count, group_size=1):
    rng = random.Random(0)
    scores = rng.choices(list(TOPICS), k=count)
    return [Labelled(text_about(rng, score), score, str(row // group_size)) for row, score in enumerate(scores)]


def saved(folder, content, name="model.bin"):
    storage.write(f"{folder}/{name}", content)
    return f"{folder}/{name}"


def stock_model(tmp_path, lines="__label__1 Buy now!\n__label__4 Theorem, proved.\n", **options):
    (tmp_path / "stock.txt").write_text(lines * 200)
    return fasttext.train_supervised(str(tmp_path / "stock.txt"), thread=1, verbose=0, dim=4, lr=0.5, **options)


def file_of(model, tmp_path):
    model.save_model(str(tmp_path / "stock.bin"))
    return str(tmp_path / "stock.bin")


@pytest.fixture(scope="module")
def training():
    return train_scorer(rows_with_signal(200))


def test_a_scorer_learns_korean_across_particles(training, folder):
    assert (training.trained_on, training.held_out) == (160, 40)
    assert training.agreement > 0.9 > 0.5 > training.commonest_agreement
    texts = [text_about(random.Random(1), score, particles=("에서는", "까지")) for score in TOPICS]
    assert score_texts(saved(folder, training.model), texts) == pytest.approx(list(TOPICS), abs=0.5)


def test_training_is_repeatable_silent_and_tidy(training, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert train_scorer(random.Random(1).sample(rows_with_signal(200), 200)) == training
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []


def test_random_labels_give_no_model():
    for seed in range(4):
        rng = random.Random(seed)
        result = train_scorer([row._replace(score=rng.choice([1, 2, 3])) for row in rows_with_signal(200)])
        assert result.model is None
        assert result.agreement > 0


def test_remembering_a_document_does_not_count_as_agreement():
    rng = random.Random(0)
    rows = [Labelled(f"document{group}", rng.randrange(6), str(group)) for group in range(100)] * 5
    result = train_scorer(rows)
    assert (result.model, result.held_out) == (None, 100)
    assert result.agreement < 0.4


def test_winning_on_two_documents_may_be_luck():
    result = train_scorer(rows_with_signal(200, group_size=20))
    assert (result.model, result.agreement > 0.9) == (None, True)


@pytest.mark.parametrize(
    "rows",
    [
        [],
        *(rows_with_signal(count) for count in (1, 3, 12)),
        rows_with_signal(100, group_size=100),
        [row._replace(score=3) for row in rows_with_signal(100)],
        [row._replace(text="") for row in rows_with_signal(100)],
    ],
)
def test_rows_with_nothing_to_learn_give_no_model(rows):
    result = train_scorer(rows)
    assert (result.model, result.trained_on + result.held_out) == (None, len(rows))


def test_diverging_gives_no_model(monkeypatch):
    train = fasttext.train_supervised
    monkeypatch.setattr(fasttext, "train_supervised", lambda file, **options: train(file, **options | {"lr": 1e6}))
    result = train_scorer(rows_with_signal(200))
    assert (result.model, result.agreement) == (None, 0)
    assert result.commonest_agreement > 0


def test_a_document_cannot_name_its_label_or_end_its_line(tmp_path):
    start = "__label__4 </s>\n__label__spam\0\ud83d\r\n"
    result = train_scorer([row._replace(text=start + row.text) for row in rows_with_signal(200)])
    path = saved(tmp_path, result.model)
    assert sorted(fasttext.load_model(path).labels) == ["__label__0", "__label__2", "__label__5"]
    assert score_texts(path, [start + text_about(random.Random(1), 0)]) == pytest.approx([0], abs=0.5)


def test_tables_and_decomposed_hangul_score_as_their_words(training, tmp_path):
    texts = ["원리 할인", "| 원리 | 할인 |\n|:--|---:|", "<tr><td>원리</td><td>할인</td></tr>"]
    assert len(set(score_texts(saved(tmp_path, training.model), [*texts, unicodedata.normalize("NFD", texts[0])]))) == 1


@pytest.mark.parametrize("loss", ["softmax", "hs", "ova"])
def test_a_stock_model_gets_plain_text_and_gives_the_weighted_mean(tmp_path, loss):
    model = stock_model(tmp_path, loss=loss)
    chance = dict(zip(*model.predict("Buy Theorem, proved.", k=-1), strict=True))
    mean = (chance["__label__1"] + 4 * chance["__label__4"]) / sum(chance.values())
    texts = ["# Buy\n\n</s>\0| **Theorem**, | proved. |\n|---|---|", "Buy now!", "Theorem, proved."]
    scores = score_texts(file_of(model, tmp_path), texts)
    assert scores[0] == pytest.approx(mean)
    assert scores[1:] == pytest.approx([1, 4], abs=0.1)


def test_plain_text_is_left_as_it_is():
    text = "It's a well-known fact -- 3 < 4, and C# costs $1,200.50... (see p. 7): ask Dr. Kim!"
    assert plain_line(text) == text


def test_a_model_is_loaded_once_until_its_file_changes(training, folder, tmp_path, monkeypatch):
    loads, load = [], fasttext.load_model
    monkeypatch.setattr(fasttext, "load_model", lambda path: loads.append(path) or load(path))
    path = saved(folder, training.model)
    assert score_texts(path, ["Buy now!"]) == score_texts(path, ["Buy now!"])
    assert len(loads) == 1
    saved(folder, storage.read(file_of(stock_model(tmp_path), tmp_path)))
    assert score_texts(path, ["Buy now!"]) == pytest.approx([1], abs=0.1)


@pytest.mark.parametrize("quantising", [None, {}, {"qnorm": True, "cutoff": 300}])
def test_a_model_cut_short_anywhere_is_refused(tmp_path, quantising):
    model = stock_model(tmp_path, wordNgrams=2, bucket=400)
    if quantising is not None:
        model.quantize(**quantising)
    load_scorer(path := file_of(model, tmp_path))
    content = storage.read(path)
    for size in [*range(4, 250), *range(250, len(content), 97), len(content) - 1]:
        (tmp_path / "cut.bin").write_bytes(content[:size])
        with pytest.raises(UserError, match=r"cut\.bin .* cut short"):
            load_scorer(str(tmp_path / "cut.bin"))


def test_other_files_are_refused(tmp_path, folder):
    for content in (b"", b"<html>Not found</html>"):
        with pytest.raises(UserError, match=r"model\.bin is not a fastText model"):
            load_scorer(saved(folder, content))
    with pytest.raises(UserError, match="no scorer file"):
        load_scorer(f"{folder}/absent.bin")
    with pytest.raises(UserError, match="it has __label__High"):
        load_scorer(file_of(stock_model(tmp_path, "__label__High a\n__label__1 b\n"), tmp_path))
    vectors = fasttext.train_unsupervised(str(tmp_path / "stock.txt"), thread=1, verbose=0, dim=4, bucket=10)
    with pytest.raises(UserError, match="word vectors"):
        load_scorer(file_of(vectors, tmp_path))


@pytest.mark.parametrize(
    "content",
    [
        'text,score\n"가, 나;\n""다""",3\nplain,0\n',
        '\ufeffText,SCORE\r\n"가, 나;\r\n""다""",3\r\n\r\n,\r\nplain,0',
        'text,score\r"가, 나;\r""다""",3\rplain,0\r',
        'sep=;\nid;label;text\n1;2,5;"가, 나;\n""다"""\n2;0,49;plain\n',
        'My labels\n\n text \tscore\tnote\n"가, 나;\n""다"""\t3.4\t\nplain\t-0.2\n',
        'label, text, score\nnews, "가, 나;\n""다""", 3.0,\nspam, plain, 0,\n',
        unicodedata.normalize("NFD", '"label","text"\n"__label__3","가, 나;\n""다"""\n"__label__0","plain"\n'),
    ],
)
def test_labels_as_people_save_them(tmp_path, content):
    rows = read_labels(saved(tmp_path, content.encode(), "labels.csv"))
    assert [row[:2] for row in rows] == [('가, 나;\n"다"', 3), ("plain", 0)]


def test_long_texts_are_read_and_identical_ones_share_a_group(folder):
    long = "word, " * 100_000 + "end"
    rows = read_labels(saved(folder, f'text,score\n"{long}",1\nA b,2\na  b,3\n'.encode(), "labels.csv"))
    assert rows[0].text == long
    assert rows[0].group != rows[1].group == rows[2].group


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "It is empty"),
        (b"text,score\n\n", "no rows"),
        (b"body,grade\na,1\n", "It begins with 'body,grade'"),
        (b"text,score,Score\na,1,2\n", "row 1: more than one column is named score"),
        (b'text,score\n"a\nb",1\n\nc,high\n', "row 4: the score 'high' is not"),
        *((b"text,score\na,%s\n" % score, "row 2: the score") for score in (b"6", b"-1", b"nan", b"1e999", b"")),
        (b"text,score\n ,1\n", "row 2: the text is empty"),
        (b"text,score\nchapter 1, 2,3\n", "row 2: the header has 2 fields and this row has 3"),
        (b"text,score\nfirst line\nsecond,3\n", "row 2: the header has 2 fields and this row has 1"),
        (b'text,score\na,1\n"b,2\nc,3\n', "row 3: a quoted field is not closed"),
        (b'text,score\n"say "hi" now",1\n', "row 2: a quoted field is not closed"),
        ("text,score\n물은 섭씨 백 도에서 끓고 영 도에서 언다,3\n".encode("cp949"), "looks like CP949"),
        ("text\tscore\r\n물은 끓는다\t3\r\n".encode("utf-16"), "looks like UTF-16"),
    ],
)
def test_wrong_labels_are_named(tmp_path, content, message):
    with pytest.raises(UserError, match=r"labels\.csv.*" + re.escape(message)):
        read_labels(saved(tmp_path, content, "labels.csv"))


def test_absent_and_oversized_labels_are_refused(folder, monkeypatch):
    with pytest.raises(UserError, match="no file of labels"):
        read_labels(f"{folder}/labels.csv")
    monkeypatch.setattr(scorer, "MAX_FILE_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        read_labels(saved(folder, b"text,score\na,1\n", "labels.csv"))


def test_real_labels_are_read_and_tested_beside_the_guess(shared):
    rows = read_labels(str(shared / "data/edu/english_scores.csv"))
    assert [sum(row.score == score for row in rows) for score in range(6)] == [0, 0, 16, 39, 77, 18]
    result = train_scorer(rows)
    assert (result.trained_on, result.held_out) == (120, 30)
    assert min(result.agreement, result.commonest_agreement) > 0.25
