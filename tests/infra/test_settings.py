import pytest

from jori.infra.errors import UserError
from jori.infra.settings import as_yaml, load_settings
from jori.schemas.interleaved import InterleavedSettings


def load(*assignments, config=None):
    return load_settings(InterleavedSettings, config, assignments)


def saved(tmp_path, content):
    (tmp_path / "settings.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / "settings.yaml"


def test_layers_merge_key_by_key(tmp_path):
    config = saved(tmp_path, "images:\n  min_side: 64\n  min_images: 2\nquality.min_words: 10\nlines:\n")
    settings = load("images.min_images=3", "quality={max_words: 99}", config=config)
    assert (settings.images.min_images, settings.images.min_side, settings.images.max_aspect) == (3, 64, 3.0)
    assert (settings.quality.min_words, settings.quality.max_words) == (10, 99)


def test_a_preset_gives_way_to_what_was_set():
    settings = load("language.min_score=0.5", "preset=english")
    assert (settings.language.code, settings.language.min_score) == ("en", 0.5)
    assert settings.quality.min_mean_word_length == 3


@pytest.mark.parametrize("assignments", [(), ("preset=english", 'pii.tokens.phone=# "x": [y]', "dedup.threshold=null")])
def test_printed_settings_load_as_themselves_and_are_all_explained(tmp_path, assignments):
    text = as_yaml(load(*assignments))
    assert load(config=saved(tmp_path, text)) == load(*assignments)
    assert "# None" not in text


@pytest.mark.parametrize("token", ["[전화]", "{phone}", "007", "no", "", "a=b"])
def test_text_settings_stay_as_typed(token):
    assert load(f"pii.tokens.phone={token}").pii.tokens.phone == token


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(tmp_path, encoding):
    config = saved(tmp_path, "pii:\r\n  tokens:\r\n    phone: 전화\r\n".encode(encoding))
    assert load(config=config).pii.tokens.phone == "전화"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("language.min_scor=0.5", r"Unknown setting language.min_scor. Did you mean language.min_score\?"),
        ("min_images=0", r"Did you mean images.min_images\?"),
        ("language.min_score=2", "language.min_score cannot be 2. .* less than or equal to 1"),
        ("language.min_score=.nan", "language.min_score cannot be nan"),
        ("language.min_score=", "needs a value"),
        ("language=ko", "section of settings.*language.code"),
        ("workers", "NAME=VALUE"),
        ("quality.stop_words=[a", "not valid UTF-8 YAML"),
    ],
)
def test_mistakes_are_named(assignment, message):
    with pytest.raises(UserError, match=message):
        load(assignment)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("images: {min_side: 1}\nimages: {min_images: 0}\n", r"duplicate key.*\(line 2\)"),
        ("- workers\n", "must map settings to values"),
        ("# 설정\n".encode("cp949"), "not valid UTF-8"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(config=saved(tmp_path, content))
