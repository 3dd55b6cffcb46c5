import random

import pytest
from selectolax.lexbor import LexborHTMLParser

from jori.tasks.data.html import scanning
from jori.tasks.data.readers.html import blocks_of, parse_html, read_html
from jori.tasks.data.readers.records import BadRow
from tests.helpers import article, curate

PARAGRAPHS = article(1, 8).split("\n\n")
PROSE = "".join(f"<p>{paragraph}</p>" for paragraph in PARAGRAPHS)
TEXT = "\n\n".join(PARAGRAPHS)
OTHER = article(2, 12).split("\n\n")
HEAD = '<title>뒷산 산책 기록 | 블로그</title><link rel="canonical" href="https://blog.example/1">'


def plain(blocks):
    return [block if isinstance(block, str) else (block.source,) for block in blocks]


def page(body):
    return plain(read_html(f"{HEAD}<body>{body}".encode())[0])


def fragment(html):
    return plain(blocks_of(parse_html(html)))


def in_article(html):
    """What `html` adds between two halves of an article."""
    blocks = page(f"<article>{PROSE}{html}{PROSE}</article>")
    written = "\n\n".join(block if isinstance(block, str) else f"<{block[0]}>" for block in blocks)
    assert written.startswith(TEXT) and written.endswith(TEXT)
    return written[len(TEXT) : -len(TEXT)].strip("\n")


MATHML = "<msup><mi>x</mi><mn>2</mn></msup>"


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("10<sup>3</sup>, 2<sup>-10</sup>, H<sub>2</sub>O", "10^3, 2^{-10}, H_2O"),
        ("e<sup>x<sup>2</sup></sup>", "e^{x^2}"),
        ("2<sup>3</sup>5, x<sup>a</sup>b, 2<sup>a</sup>, 10 <sup>-3</sup>", "2^{3}5, x^{a}b, 2ª, 10 ^{-3}"),
        ('10<span style="vertical-align: super">3</span> x<span style="vertical-align:sub">1</span>', "10^3 x_1"),
        (r"a\[0\] \(group\)", r"a\[0\] \(group\)"),
        ('<math><mfrac linethickness="0"><mi>n</mi><mi>k</mi></mfrac></math>', r"${n \atop k}$"),
        ("<math><msup><mrow><mi>a</mi><mi>b</mi></mrow><mn>2</mn></msup></math>", "${ab}^{2}$"),
        ("<math><mmultiscripts><mi>C</mi><mprescripts/><none/><mn>14</mn></mmultiscripts></math>", "${}^{14}C$"),
        (
            '1<sup>st</sup> A<sup>®</sup> b<sup><a href="#n">4</a></sup> c<a href="#n"><sup>5</sup></a>',
            "1st A® b[4] c[5]",
        ),
        (f"<math>{MATHML}</math>", "$x^{2}$"),
        ("<math><mfrac><mn>1</mn><msqrt><mi>n</mi></msqrt></mfrac><mo>%</mo></math>", r"$\frac{1}{\sqrt{n}}\%$"),
        (
            "<math><msubsup><mo>∑</mo><mi>i</mi><mi>n</mi></msubsup><mover><mi>v</mi><mo>→</mo></mover></math>",
            r"$∑_{i}^{n}\vec{v}$",
        ),
        (
            f'<span class="katex"><span class="katex-mathml"><math><semantics>{MATHML}<annotation '
            'encoding="application/x-tex">x^2</annotation></semantics></math></span>'
            '<span class="katex-html">x2</span></span>',
            "$x^2$",
        ),
        (
            '<span class="MathJax_Preview">x2</span><span class="MathJax">x2</span>'
            '<script type="math/tex">x^2<y</script>',
            "$x^2<y$",
        ),
        ('<script type="math/tex; mode=display">a % why\n+ b</script>', "$$a + b$$"),
        (f'<span class="MathJax" data-mathml="<math>{MATHML}</math>">x2</span>', "$x^{2}$"),
        (
            '<mjx-container><mjx-math><mjx-msup><mjx-mi><mjx-c class="mjx-c1D465"></mjx-c></mjx-mi><mjx-script>'
            '<mjx-c class="mjx-c32"></mjx-c></mjx-script></mjx-msup></mjx-math></mjx-container>',
            "$x^{2}$",
        ),
        (
            '<mjx-container display="true"><svg><g data-mml-node="math"><g data-mml-node="mfrac"><use data-c="31"/>'
            '<use data-c="32"/><rect/></g></g></svg></mjx-container>',
            r"$$\frac{1}{2}$$",
        ),
        (
            f'<span class="mwe-math-element"><span style="display: none;">'
            f'<math alttext="{{\\displaystyle x^{{2}}}}">{MATHML}'
            '</math></span><img src="a.svg" alt="{\\displaystyle x^{2}}"></span>',
            "$x^{2}$",
        ),
        ('<img class="latex" src="a.png" alt="x^2" height="14">', "$x^2$"),
        (r'<img src="a.png" alt="\frac{a}{b}">', r"$\frac{a}{b}$"),
        ('<img src="https://latex.codecogs.com/svg.latex?a+%5Cpi">', r"$a+\pi$"),
        (r"\(a_1\), <code>\(b\)</code>", r"$a_1$, \(b\)"),
        ('<span class="math">수학 시간</span>', "수학 시간"),
    ],
)
def test_formulas_keep_their_value(html, text):
    assert in_article(f"<p>{html}</p>") == text


@pytest.mark.parametrize(
    ("html", "source"),
    [
        ('<img src="blur.jpg" data-lazy-src="full.jpg">', "full.jpg"),
        ('<img src="blank.gif" width="1" height="1" data-original="full.jpg">', "full.jpg"),
        ('<img src="s.jpg" srcset="s.jpg 300w, w_9,h_9/full.jpg 1200w,m.jpg 600w">', "w_9,h_9/full.jpg"),
        ('<img src="s.jpg" srcset="s.jpg, full.jpg 2x">', "full.jpg"),
        ('<img src="full.jpg" width="2000" srcset="s.jpg 300w, m.jpg 600w">', "full.jpg"),
        ('<img src="full.jpg" srcset="thumb.jpg">', "full.jpg"),
        ('<img src="data:image/gif;base64,AA" data-srcset="full.jpg 900w">', "full.jpg"),
        ('<picture><!-- a --><source srcset="s.webp 300w, full.webp 900w"><img src="s.jpg"></picture>', "full.webp"),
        ('<figure><div><img src="blur.jpg"></div><noscript><img src="full.jpg"></noscript></figure>', "full.jpg"),
        ('<noscript><img src="full.jpg"></noscript><img data-src="full.jpg">', "full.jpg"),
        ('<img src="data:image/gif;base64,AA" data-own-script="full.jpg">', "full.jpg"),
        ('<figure class="image-popup"><img src="full.jpg"></figure>', "full.jpg"),
        ('<a href="/attachment"><img src="full.jpg"></a>', "full.jpg"),
        (r'<img src="full.jpg" alt="C:\temp\photo.jpg">', "full.jpg"),
    ],
)
def test_the_full_picture_is_taken_once(html, source):
    assert in_article(html) == f"<{source}>"


def test_pictures_that_differ_all_stay():
    pairs = "".join(f'<img src="blur.jpg"><noscript><img src="{name}"></noscript>' for name in "ab")
    assert in_article(f'{pairs}<img src="c"><img src="d">') == "<a>\n\n<b>\n\n<c>\n\n<d>"


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ("<tr><td><div><p>a</p></div><td>b<br>c<tr><td><ul><li>d<li>e</ul><td>f|g", "a | b c\nd e | f\\|g"),
        ('<tr><td rowspan="2">a<td colspan="2">b<td>c<tr><td>d<td>e<td>f', "a | b | | c\n| d | e | f"),
        ('<tr><td>a<td><img src="p">b<td>c<tr><td>d<td>e<td>f', "a | b | c\n\n<p>\n\nd | e | f"),
        ('<caption>표</caption><tr><th class="date">1일<td><a href="/a">가</a>', "표\n1일 | 가"),
        ("<tr><td><p>a</p><p>b</p>", "a\n\nb"),
        ("<tr><td><pre>1\n2</pre><td><pre>a\n  b</pre>", "```\na\n  b\n```"),
        ('<tr><td class="rating">5<td class="comment">good<td class="rank">1', "5 | good | 1"),
        ('<tr><td>a<td class="share"><a href="/s">s</a><td>c', "a | | c"),
    ],
    ids=["blocks", "spans", "picture", "named", "layout", "line numbers", "named columns", "dropped cell"],
)
def test_a_table_row_is_a_line(rows, text):
    assert in_article(f"<table>{rows}</table>") == text


@pytest.mark.parametrize(
    ("html", "text"),
    [
        (
            '<pre><span class="ln">1</span><span class="hljs-comment"># a</span>\n b<button>Copy</button></pre>',
            "```\n# a\n b\n```",
        ),
        ("<pre>```\na\n```</pre>", "````\n```\na\n```\n````"),
        ('<div class="__se_code_view">if a:\n  b</div>', "```\nif a:\n  b\n```"),
        ("<pre><div>a</div><div>&nbsp;b</div></pre>", "```\na\n b\n```"),
    ],
)
def test_code_is_fenced(html, text):
    assert in_article(html) == text


@pytest.mark.parametrize(
    "html",
    [
        "<p>\u200b</p><p><span>\ufeff</span><br>\u3164</p>",
        f'<div style="color:red; DISPLAY : none !important"><p>{OTHER[0]}</p><img src="a.png"></div>',
        f'<p hidden>{OTHER[0]}</p><span class="sr-only">건너뛰기</span>',
        '<img src="t.gif" width="1" height="1"><img src="i.png" width="16" height="16"><img src="/blank.gif">',
        '<div class="revenue_unit_wrap"><div>728x90</div></div><div>반응형</div><p>ADVERTISEMENT</p>',
        '<div class="sharedaddy"><h3>Like this:</h3><span>Like</span> <span>Loading…</span></div>',
        f'<div id="jp-relatedposts"><h3>Related</h3><p>{OTHER[0]}</p></div>',
        '<div class="postShareButtons"><a href="https://sns.example/s">보내기</a></div>',
        '<p>Read more: <a href="/2">Another day</a></p>',
        '<div><h3><a href="/2">다음 날의 기록</a></h3><a href="/2"><img src="t.png"></a><p>요약입니다</p></div>',
        '<ul><li><a href="https://blog.example/2">둘째 글</a><li><a href="/3">셋째 글</a></ul>',
        '<p class="post-meta">2024. 1. 15. 홍길동</p>',
        '<img src="t.gif" style="width: 1px; height: 1px">',
        '<div><span class="author">홍길동</span> ・ <span class="date">어제</span></div>',
        "<noscript>자바스크립트를 켜세요</noscript>",
    ],
)
def test_furniture_and_what_is_not_seen_go(html):
    assert in_article(html) == ""


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<p>가\u200b나\xad다 👩\u200d💻 می\u200cروم</p>", "가나다 👩\u200d💻 می\u200cروم"),
        ('<p>좋다 <img class="emoji" alt="🙂" src="e.png"></p>', "좋다 🙂"),
        ('<p>우리가 처음 만난 날은 <span class="date">어제</span>였다</p>', "우리가 처음 만난 날은 어제였다"),
        ('<h2 id="related-work"><a href="#related-work">관련 연구</a></h2>', "관련 연구"),
        ('<ul><li><a href="https://other.example/a">참고 문헌</a></ul>', "- 참고 문헌"),
        ("<p><time>10:00</time> 출발</p>", "10:00 출발"),
        ('<div hidden="until-found">접힌 절</div>', "접힌 절"),
        (
            "".join(f'<section id="{name}"><h2>{name}</h2>글</section>' for name in ("method", "related-work", "end")),
            "method\n\n글\n\nrelated-work\n\n글\n\nend\n\n글",
        ),
        ('<div class="has-sidebar md:hidden tag-ads">내용</div>', "내용"),
        ('<div class="social-embed"><blockquote>인용<footer>저자</footer></blockquote></div>', "인용\n저자"),
        (
            '<figure><img src="a"><figcaption>설명 <span class="credit">통신사</span></figcaption></figure>',
            "<a>\n\n설명",
        ),
        (f'<div class="caption">{OTHER[0]}</div><div class="caption">{OTHER[0][:-9]}… more</div>', OTHER[0]),
    ],
)
def test_what_only_looks_like_furniture_stays(html, text):
    assert in_article(html) == text


LONG_COMMENTS = f'<div id="comments">{"".join(f"<div><p>{text}</p></div>" for text in OTHER)}</div>'


@pytest.mark.parametrize(
    "body",
    [
        f"<div>{PROSE}</div>{LONG_COMMENTS}",
        f"<aside>{''.join(f'<p>{text}</p>' for text in OTHER)}</aside><div>{PROSE}</div>",
        f'<div class="sidebar-layout"><div>{PROSE}</div></div>',
        f'<div id="app" style="display:none">{PROSE}</div>',
        f"<noscript>{PROSE}</noscript>",
        f'<table><tr><td><a href="/a">처음</a><td>{PROSE}</table>',
        "".join(f'<div class="part"><div class="text"><p>{text}</p></div></div><nav>길</nav>' for text in PARAGRAPHS),
    ],
    ids=["comments", "aside", "misnamed", "shown by a script", "noscript", "table", "in parts"],
)
def test_the_body_is_found(body):
    assert page(f'<div><a href="/">블로그</a></div>{body}<footer>회사 소개</footer>') == [TEXT]


def test_the_headline_lead_and_cover_are_found_apart_from_the_body():
    opening = f"""<div><a href="/c">일상</a><div class="title">뒷산 산책 기록</div><span class="date">어제</span>
    <p>{OTHER[0]}</p><figure><img src="cover"><figcaption>정상</figcaption></figure></div>"""
    blocks = page(f'<h1><a href="/">블로그</a></h1>{opening}<div class="entry-content">{PROSE}</div>')
    assert blocks == [f"뒷산 산책 기록\n\n{OTHER[0]}", ("cover",), f"정상\n\n{TEXT}"]


def test_a_short_post_outweighs_furniture_that_is_longer():
    post = '<div><h3>뒷산 산책 기록</h3><div class="post-body"><p>힘들다 그냥</p></div></div>'
    assert page(f'{post}<div class="recommend"><div><p>{OTHER[0][:40]}</p></div></div>') == [
        "뒷산 산책 기록\n\n힘들다 그냥"
    ]


def test_a_thread_keeps_all_its_posts():
    post = '<article><a class="author" href="/u">회원</a><div><div class="text">{}</div></div></article>'
    posts = [PROSE, "저도 가 봤어요.", OTHER[0]]
    thread = f"<h1>뒷산 산책 기록</h1><div>{''.join(map(post.format, posts))}</div>"
    assert page(thread) == [f"뒷산 산책 기록\n\n{TEXT}\n\n{posts[1]}\n{posts[2]}"]


@pytest.mark.parametrize(
    ("codec", "label", "text"),
    [
        ("cp949", "x-windows-949", "똠방각하"),
        ("cp949", "utf-8", PARAGRAPHS[0]),
        ("cp949", "iso-8859-1", PARAGRAPHS[0]),
        ("cp949", "", PARAGRAPHS[0]),
        ("utf-16", "", "한국어"),
        ("cp932", "Windows-31J", "日本語①"),
        ("iso2022_jp", "iso-2022-jp", "日本語"),
        ("cp874", "windows-874", "ภาษาไทย"),
        ("cp1254", "iso-8859-9", "“Türkçe ğ”"),
        ("cp1252", "us-ascii", "“café”"),
        ("cp1252", "iso-8859-1", "Größe, Füße, übermäßig süß " * 20 + "à côté"),
    ],
    ids=lambda value: value[:13],
)
def test_a_charset_is_read_as_a_browser_reads_it(codec, label, text):
    assert read_html(f'<meta charset="{label}"><p>{text}</p>'.encode(codec))[0] == [text]


@pytest.mark.parametrize(
    ("codec", "text"), [("gbk", "今天的天气很好我们一起去公园散步吧"), ("cp1251", "Сегодня хорошая погода")]
)
def test_an_undeclared_charset_is_not_taken_for_korean(codec, text):
    with pytest.raises(BadRow, match="not UTF-8"):
        read_html(f"<p>{text * 9}</p>".encode(codec))


def test_the_headline_is_written_once():
    assert page(f"<article><h1>뒷산 산책 기록</h1><p>뒷산 산책 기록</p>{PROSE}</article>") == [
        f"뒷산 산책 기록\n\n{TEXT}"
    ]


def test_a_hidden_body_outweighs_a_notice():
    assert page(f"<div><p>잠시만 기다려 주세요. 곧 화면이 열립니다.</p></div><nav>길</nav><div hidden>{PROSE}</div>")[
        0
    ].endswith(TEXT)


def test_a_closing_notice_goes():
    endings = '<p>Follow us on <a href="https://sns.example/a">Sns</a></p><p>ⓒ 신문, 무단 전재 금지</p>'
    assert page(f"<article>{PROSE}{endings}</article>") == [TEXT]


def test_a_post_with_zero_width_spacers_passes_the_default_rules(tmp_path):
    lines = "".join(f"<p><span>{text}</span></p><p><span>\u200b</span></p>" for text in PARAGRAPHS)
    (source := tmp_path / "in").mkdir()
    (source / "a.html").write_text(f'<div class="se-main-container"><div>{lines}</div></div>')
    (row,) = curate(source, tmp_path / "out", "images.min_images=0").kept
    assert row["texts"] == [TEXT]


def test_a_character_cut_in_two_does_not_cost_the_page():
    content = f'<meta charset="euc-kr"><article>{PROSE}</article>'.encode("cp949") + b"<nav>\xb0</nav>"
    assert read_html(content)[0] == [TEXT]


@pytest.mark.parametrize(
    "unit",
    [
        "<div>",
        "<ul><li>",
        "<li><dd>",
        "<div></span>",
        "<span><div></span>",
        "<td><span>",
        "<p><ul>",
        "<svg><a>",
        "<div/>",
    ],
)
def test_deep_nesting_is_refused_before_parsing(unit):
    with pytest.raises(BadRow, match="nested deeper"):
        parse_html(unit * 3000)


def test_other_costly_markup_is_refused_before_parsing():
    with pytest.raises(BadRow, match="attributes"):
        parse_html(f"<p {' '.join(f'a{number}' for number in range(2000))}>")
    with pytest.raises(BadRow, match="unclosed"):
        parse_html("".join(f"<p><b id={number}></p>" for number in range(3000)))


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "<p>a"),
        ("<ul>", "<li><p>a"),
        ("<dl>", "<dt><dd>a"),
        ("<table>", "<tr><th><td><font>a"),
        ("", "<svg><g/></svg>a<br>"),
    ],
)
def test_end_tags_that_may_be_left_out_are_no_nesting(opening, unit):
    assert "".join(fragment(opening + unit * 3000)).count("a") == 3000


def test_nesting_up_to_the_limit_is_read():
    assert page("<div>" * (scanning.MAX_DEPTH - 2) + PROSE) == [TEXT]


def test_the_table_of_elements_is_the_parsers_tree():
    tags = "p div b a li table td svg math mi xmp style template noscript link br x-y textarea title".split()
    pieces = [f"<{slash}{tag}>" for tag in tags for slash in ("", "/")]
    pieces += ["가", "<", "<!-- > <p> -->", "<?a b?>", '<p title="a>b" =c "d=e>', "<img src=a>", "<![CDATA[<i>]]>"]
    rng = random.Random(0)
    for _ in range(1000):
        tree = parse_html(html := "".join(rng.choices(pieces, k=rng.randrange(30))))
        numbers = {node.mem_id: number for number, node in enumerate(tree.nodes)}
        assert tree.parent.tolist()[1:] == [numbers[node.parent.mem_id] for node in tree.nodes[1:]], html
        assert all(blocks_of(tree)) and all(read_html(html.encode())[0])


def test_condensing_changes_no_text():
    pieces = ["<p class=a>", "</p>", "<b style='a>b'>", "</b>", "<a href=/a/>", "</a>", "<td id=b>", "<table>", "<li>"]
    pieces += ["<!-- <p> -->", "<script>if (a<b) '<p>'</script>", "<style>p>b{}</style >", "<svg><g d='a'/>글</svg>"]
    pieces += ["<script><!-- write('<script>a</script>') --></script>", "<script>'<!--'</script>", "<body class=c>"]
    pieces += ["<textarea><p class=a></textarea>", "< ", "가", "b", "&amp;"]
    rng = random.Random(0)
    for _ in range(1000):
        html = "<body>" + "".join(rng.choices(pieces, k=rng.randrange(20)))
        whole = LexborHTMLParser(html)
        whole.strip_tags(["script", "style", "svg"])
        assert parse_html(html).nodes[0].text() == whole.body.text(), html
