import random

import pytest
from ruamel.yaml import YAML

from jori.tasks.data.readers.front_matter import split_front_matter
from jori.tasks.data.readers.markdown import read_markdown


def read(text, mdx=False):
    return [block if isinstance(block, str) else block[:2] for block in read_markdown(text.encode(), mdx)[0]]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"$a_{i} * b_{j} * c$ 와 $$x \\ \{y\} < 1$$", r"$a_{i} * b_{j} * c$ 와 $$x \\ \{y\} < 1$$"),
        ("$5 *and* $6", "$5 and $6"),
        ("2*3*4, 1~~3명과 4~~5명", "2*3*4, 1~~3명과 4~~5명"),
        ("글[^1]\n\n[^1]: https://a.example", "글[1]\n\n[1] https://a.example"),
        ("~입니다~ 1~2 ~~지움~~ `~~a~~`", "~입니다~ 1~2 지움 ~~a~~"),
        ('[글]({{ site.baseurl }}{% post_url 2017-a %}){:target="_blank"} `{: .a}` {:.2f}', "글 {: .a} {:.2f}"),
        ("Map<K, V>와 <Foo>안</Foo>과 <T>, <title>\n\n뒤</title>", "Map<K, V>와 안과 <T>, <title>\n\n뒤"),
    ],
)
def test_inline_markup(written, text):
    assert read(written) == [text]


def test_a_paragraph_may_be_empty_in_mdx():
    assert read("[](a)\n\n글", mdx=True) == ["글"]


def test_a_highlight_block_is_code():
    assert read("글\n{% highlight py linenos %}\n# a\n  *b*\n{% endhighlight %}\n뒤") == read(
        "글\n```\n# a\n  *b*\n```\n뒤"
    )


def test_markdown_goes_on_after_a_lone_break():
    assert read('<br/>\n![가 *"나"*](100%25&.png)\n**글**') == [("100%25&.png", '가 "나"'), "글"]


@pytest.mark.parametrize("unit", ["<br>\n# a\n", "    ", "<T>", "~~a ", "{: .a", "]({{ '"])
def test_repeated_markup_is_read_to_its_end(unit):
    assert "끝" in read(unit * 3000 + "끝", mdx=True)[-1]


def test_yaml_reads_as_ruamel_writes_it(tmp_path):
    rng = random.Random(0)

    def value(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice([None, True, 7, -1.5, "no", "7", "null", "a: b", "가\n나", "", "😀 #1", "010"])
        values = [value(depth - 1) for _ in range(rng.randrange(4))]
        return values if rng.random() < 0.5 else {f"k{place}": inner for place, inner in enumerate(values)}

    for _ in range(50):
        YAML(typ="safe", pure=True).dump(fields := {"a": value(3)}, path := tmp_path / "fields.yaml")
        assert split_front_matter(f"---\n{path.read_text(encoding='utf-8')}\n---\n글") == (fields, "\n글")


def test_yaml_past_the_limit_of_nesting_is_carried_as_text():
    written = "a: " + "[" * 5000
    assert split_front_matter(f"---\n{written}\n---") == ({"front_matter": written}, "")
