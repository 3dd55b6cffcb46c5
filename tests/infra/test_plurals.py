import pytest

from jori.infra.plurals import count_of


@pytest.mark.parametrize(
    ("count", "plural", "expected"),
    [
        (1, "files", "1 file"),
        (0, "files", "0 files"),
        (2000, "pages", "2,000 pages"),
        (1, "pages", "1 page"),
        (1, "processes", "1 process"),
        (1, "model calls", "1 model call"),
    ],
)
def test_a_count_agrees_with_its_noun(count, plural, expected):
    assert count_of(count, plural) == expected
