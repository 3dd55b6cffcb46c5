import json
import random

import pytest

from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.html import read_html
from jori.tasks.data.readers.sources import find_source
from tests.helpers import article, curate, photo

FIRST, SECOND, THIRD = article(1, 3).split("\n\n")


@pytest.fixture
def read(tmp_path):
    def read(content, name="blog/post.md"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        (part,) = find_source(str(tmp_path), "/elsewhere").parts
        (record,) = (record for chunk in read_chunks(part, range(3), 100) for record in chunk.records)
        return record.fields

    return read


def blocks(fields):
    pairs = zip(fields["texts"], fields["images"], strict=True)
    return [text or (image["path"], image["alt"]) for text, image in pairs]


MARKDOWN = """---
title: 제목
date: 2024-01-15
---
# 머리

**굵은** 글과 [링크](https://example.com), List<String>과 <script> 태그.
이어서<br>다음 줄 ![고양이](<../그림/a b.png?v=1#x>) 뒤 <!-- 메모 -->

```python
def f():

    return "<b>"  # ![x](y.png)
```

| 가 | 나 |
|---|---|
| 1 | `2` |

3. 셋
   - 안쪽
4. 넷

<p align="center"><img src="/assets/b.png" alt="개"></p>

![]({{ site.baseurl }}/c.png) ![][d] ![](//example.com/e.png)

[d]: https://example.com/d.png?w=1
"""


@pytest.mark.parametrize("saved", [MARKDOWN, "\ufeff" + MARKDOWN.replace("\n", "\r\n")], ids=["clean", "windows"])
def test_markdown(read, saved):
    fields = read(saved)
    assert (fields["id"], fields["metadata"]) == ("blog/post.md", {"title": "제목", "date": "2024-01-15"})
    assert blocks(fields) == [
        "머리\n\n굵은 글과 링크, List<String>과 <script> 태그. 이어서\n다음 줄",
        ("그림/a b.png", "고양이"),
        '뒤\n\n```\ndef f():\n\n    return "<b>"  # ![x](y.png)\n```\n\n가 | 나\n1 | 2\n\n3. 셋\n  - 안쪽\n4. 넷',
        ("assets/b.png", "개"),
        ("c.png", None),
        ("https://example.com/d.png?w=1", None),
        ("https://example.com/e.png", None),
    ]


@pytest.mark.parametrize(
    ("opening", "metadata", "text"),
    [
        ('+++\ntitle = "a"\n+++', {"title": "a"}, "글"),
        ("---\n---", {}, "글"),
        ("---\ntitle: a: b\n---", {"front_matter": "title: a: b"}, "글"),
        ("---\ndate: 2024-13-45\n---", {"date": "2024-13-45"}, "글"),
        ("---\na: &x [*x]\n---", {"front_matter": "a: &x [*x]"}, "글"),
        ("---\n\n앞 글\n\n---", {}, "앞 글\n\n글"),
    ],
)
def test_front_matter(read, opening, metadata, text):
    fields = read(f"{opening}\n글")
    assert (fields["metadata"], fields["texts"]) == (metadata, [text])


@pytest.mark.parametrize(
    "written",
    ["01048217733", "01234", "1.10", "+8210", "0x1F", "1_000", "1e3", ".inf", "9" * 30, "2024-01-15T09:00:00Z"],
)
def test_front_matter_keeps_what_a_number_would_change(read, written):
    fields = read(f"---\na: {written}\nb: [{written}, 7, -1.5, true]\n---\n글")
    assert fields["metadata"] == {"a": written, "b": [written, 7, -1.5, True]}


def test_toml_keeps_a_version(read):
    assert read("+++\na = 1.10\nb = 1.5\n+++\n글")["metadata"] == {"a": "1.10", "b": 1.5}


def test_mdx_keeps_what_its_components_hold(read):
    text = 'import Note from "./note"\n\n<Note>\n\n    안의 **글**\n\n</Note>\n\n<Image src="a.png" alt="그림" />'
    assert blocks(read(text, "a.mdx")) == ["안의 글", ("a.png", "그림")]


@pytest.mark.parametrize("wrapper", ["article", "div"])
def test_html_keeps_the_post_and_its_images(read, wrapper):
    page = f"""<html><head><title>제목</title><link rel="canonical" href="https://example.com/p"></head><body>
    <nav><a href="/">홈</a><img src="logo.png"></nav><div><a href="/a">다른 글</a><img src="other.png"></div>
    <{wrapper}><figure><img src="blank.gif" data-src="a" alt="가"><noscript><img src="a"></noscript>
    <figcaption>설명</figcaption></figure><p>{FIRST}</p><script>track()</script>
    <p><a href="big"><img src="https://example.com/b?w=1"></a></p><p>{SECOND}</p>
    <pre><code>if a:<br>    <span>b</span></code></pre><p>{THIRD}</p>
    <div class="share"><a href="/s">공유</a></div></{wrapper}>
    <footer>저작권</footer></body></html>"""
    fields = read(page, "blog/post.HTML")
    assert fields["metadata"] == {"title": "제목", "url": "https://example.com/p"}
    assert blocks(fields) == [
        ("blog/a", "가"),
        f"설명\n\n{FIRST}",
        ("https://example.com/b?w=1", None),
        f"{SECOND}\n\n```\nif a:\n    b\n```\n\n{THIRD}",
    ]


def test_pictures_beside_the_text_belong_to_the_post(read):
    page = f"""<div><a href="/"><img src="logo.png"></a></div><div class="wrap sidebar"><div><img src="a.png"></div>
    <div><p>{FIRST}</p><p>{SECOND}</p></div><div><a href="b.png"><img src="b.png"></a></div></div>"""
    assert blocks(read(page, "a.html")) == [("a.png", None), f"{FIRST}\n\n{SECOND}", ("b.png", None)]


PROSE = "".join(f"<p>{paragraph}</p>" for paragraph in article(2, 8).split("\n\n"))
PART = '<p>김치찌개 구천 원</p><a href="big.jpg"><img src="a.png"></a>'
LINKS = '<a href="/a">지난 글 보기</a> <a href="/b"><img src="other.png">다음 글 보기</a>'


@pytest.mark.parametrize(
    "page",
    [
        f'<article>{PROSE}<section id="menu">{PART}</section></article>',
        f'<article>{PROSE}<div class="share">{PART}</div></article>',
        f'<div>{PROSE}<div class="menu">{PART}</div></div>',
        f'<div class="post"><header><h1>김치찌개 구천 원</h1><img src="a.png"></header>{PROSE}</div>',
        f'<div><header><h1>김치찌개 구천 원</h1><img src="a.png"></header><div>{PROSE}</div></div>',
        f'<article>{PROSE}<p>김치찌개 구천 원</p><button>확대<img src="a.png"></button></article>',
        f'<div><div><p>김치찌개 구천 원</p></div><div>{PROSE}<img src="a.png"></div></div>',
    ],
    ids=["section", "named", "no article", "hero", "hero beside the body", "button", "lead"],
)
def test_html_keeps_every_part_of_the_post(read, page):
    fields = read(f'<header><h1><a href="/">블로그</a></h1><img src="logo.png"></header>{page}', "a.html")
    paragraphs = "\n\n".join(filter(None, fields["texts"])).split("\n\n")
    assert sorted(paragraphs) == sorted(["김치찌개 구천 원", *article(2, 8).split("\n\n")])
    assert [image["path"] for image in fields["images"] if image] == ["a.png"]


@pytest.mark.parametrize(
    "extra",
    [
        f'<div class="menu">{LINKS}</div>',
        f'<div class="another_category">{LINKS}</div>',
        f"<aside>{LINKS}</aside>",
        f'<ol class="commentlist"><li><p>{FIRST}</p></li></ol>',
        "<form><label>메일로 받기</label><input></form>",
    ],
)
def test_html_drops_the_furniture_within_an_article(read, extra):
    assert blocks(read(f"<article>{PROSE}{extra}</article>", "a.html")) == [article(2, 8)]


@pytest.mark.parametrize(("written", "shown"), [("\x08", " "), ("&#8;", " "), ("&amp;#12;", "&#12;")])
def test_control_characters_and_spelt_out_entities(read, written, shown):
    page = f"<article><p>{article(0, 1)}</p><nav><a href=/>처음</a></nav>가{written}나<p>{article(1, 1)}</p></article>"
    assert blocks(read(page, "post.html")) == [f"{article(0, 1)}\n\n가{shown}나\n\n{article(1, 1)}"]


@pytest.mark.parametrize("name", ["post.html", "post.md"])
def test_any_tag_soup_is_a_record(read, name):
    tags = "p /p div /div article nav /nav table td tr pre /pre li a /a form script /script header h1 body head o:p !--"
    pieces = [f"<{tag}>" for tag in tags.split()] + "&#8; &amp;#12; &#xD800; \x08 \ufffe ``` # | --- ![a](b)".split()
    pieces += ["\n\n", '<div class="share">', *[article(0, 1)] * 6]
    rng = random.Random(0)
    for _ in range(200):
        fields = read("시작" + "".join(rng.choices(pieces, k=rng.randrange(40))), name)
        assert len(fields["texts"]) == len(fields["images"]) and json.dumps(fields, ensure_ascii=False).encode()


def test_a_header_left_open_does_not_take_the_post_with_it(read):
    text = " ".join(article(3).split())
    assert blocks(read(f"<header><nav>{LINKS}</nav><div><p>{text}</p></div>", "a.html")) == [text]


def test_a_picture_beside_the_text_brings_no_other_neighbour(read):
    page = f'<div><div><img src="a.png"></div><div>{PROSE}</div><div>{LINKS}</div></div>'
    assert blocks(read(page, "a.html")) == [("a.png", None), article(2, 8)]


def test_table_cells_keep_their_column(read):
    table = "<table><tr><td><p>a</p><td><p>b</p><tr><td><td>c</table>"
    assert read(f"{table}</body></html>\n\n뒤")["texts"] == ["a | b\n| c\n\n뒤"]


@pytest.mark.parametrize("encoding", ["cp949", "utf-8"])
def test_html_that_declares_its_charset(read, encoding):
    assert read(f'<meta charset="euc-kr"><p>똠 {FIRST}'.encode(encoding), "a.html")["texts"] == [f"똠 {FIRST}"]


@pytest.mark.parametrize("name", ["a.md", "a.html"])
def test_an_empty_post_is_a_record(read, name):
    assert read("", name)["texts"] == []


def test_html_too_deep_to_read_is_not_cut_silently(read):
    assert read("<div>" * 5000 + FIRST, "a.html").reason == "invalid_html"


def test_a_new_reader_of_markup_makes_a_new_version_of_posts_only(tmp_path, monkeypatch):
    sources = {"a.html": f"<p>{article(1)}", "a.jsonl": json.dumps({"text": article(1)})}
    for name, content in sources.items():
        (tmp_path / name).write_text(content)

    def kept(name):
        return curate(tmp_path / name, tmp_path / f"out-{name}", "images.min_images=0").kept[0]["texts"]

    before = {name: kept(name) for name in sources}
    entries = set((tmp_path / "out-a.jsonl").glob("*/*/*"))
    monkeypatch.setattr("jori.tasks.data.readers.formats.MARKUP_REVISION", -1)
    monkeypatch.setattr("jori.tasks.data.readers.html.read_html", lambda content: ([article(2)], {}))
    assert kept("a.html") == [article(2)] != before["a.html"]
    assert kept("a.jsonl") == before["a.jsonl"] and set((tmp_path / "out-a.jsonl").glob("*/*/*")) == entries


def test_a_folder_of_posts(tmp_path, monkeypatch):
    monkeypatch.setattr("jori.tasks.data.readers.posts.MAX_POST_BYTES", 1 << 20)
    files = {
        "posts/a.md": f"---\nid: 5\n---\n{article(1)}\n\n![사진](../img/%EA%B0%80.jpg)".encode(),
        "posts/b.md": article(2).encode("cp949"),
        "posts/c.md": article(3).encode("utf-16"),
        "posts/d.md": b"a" * (2 << 20),
        "img/가.jpg": photo(),
        "package.json": b"{}",
    }
    for name, content in files.items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    result = curate(tmp_path / "in", tmp_path / "out")
    (row,) = result.kept
    assert (row["id"], row["images"]) == ("posts/a.md", [None, str(tmp_path / "in/img/가.jpg")])
    assert (row["image_info"][1]["alt"], json.loads(row["metadata"])) == ("사진", {"id": 5})
    details = {row["source_file"]: row["detail"] for row in result.rejected}
    assert "CP949" in details["posts/b.md"]
    assert "UTF-16" in details["posts/c.md"]
    assert "limit of 1 MiB" in details["posts/d.md"]


def test_a_crawled_page_takes_its_charset_and_the_base_of_its_images_from_the_crawler():
    page = "<p>서울의 가을 하늘은 높고 푸르다.</p><img src='../a.jpg?w=9'>"
    blocks, _ = read_html(page.encode("cp949"), "https://example.org/x/y/z", "euc-kr")
    assert (blocks[0], blocks[1].source) == ("서울의 가을 하늘은 높고 푸르다.", "https://example.org/x/a.jpg?w=9")
    blocks, _ = read_html(f"<base href='//cdn.example.org/i/j/'>{page}".encode(), "https://example.org/x/y/z")
    assert blocks[1].source == "https://cdn.example.org/i/a.jpg?w=9"
