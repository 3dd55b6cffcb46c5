"""What tags, attributes and the words in class names say about an element."""

from collections.abc import Mapping

import numpy as np

from jori.tasks.data.html import scanning as s

_HEADINGS = "h1 h2 h3 h4 h5 h6"
_BLOCKS = f"""{_HEADINGS} address article aside blockquote body caption center dd details dialog dir div dl dt fieldset
    figcaption figure footer form header hgroup hr legend li main menu nav ol p pre section summary table tbody td tfoot
    th thead tr ul"""
_FORMATTING = "a b big code em font i nobr s small strike strong tt u"
_TAGS = {
    s.VOID: "area base basefont bgsound br col embed frame hr image img input keygen link meta param source track wbr",
    s.RAW: "script style textarea title xmp iframe noembed noframes plaintext",
    s.UNREAD: "script style iframe svg",
    s.IDLE: "span b i u em strong font small meta link",
    s.READ_LATER: "img image amp-img source ol td th meta link base",
    s.FORMATTING: _FORMATTING,
    s.SELF_ENDING: "option a",
    s.TABLE_PART: "table caption tbody thead tfoot tr td th",
    s.SCOPE: "table td th caption",
    s.BOUNDARY: """object marquee applet template noscript select button foreignobject desc mi mo mn ms mtext
        annotation-xml""",
    s.PASSED: "address div p",
    s.LIST: "ul ol",
    s.FOREIGN: "svg math",
    s.MERGED: "html head body",
    s.ONLY_HTML: f"""{_HEADINGS} b big blockquote br center code dd div dl dt em embed hr i img li menu meta nobr ol p
        pre ruby s small span strong strike sub sup table tt u ul var""",
    s.BLOCK: _BLOCKS,
    s.HEADING: _HEADINGS,
    s.H1: "h1",
    s.GROUP: "ul ol li dl table tbody thead tr blockquote figure pre details",
    s.IMAGE: "img amp-img",
    s.ANCHOR: "a",
    s.CONTROL: "button input select textarea label",
    s.TABLE: "table",
    s.CELL: "td th",
    s.PARAGRAPH: "p",
    s.FORM: "form",
    s.QUOTE: "blockquote",
    s.ITEM: "li dt dd",
    s.ARTICLE: "article",
    s.NOSCRIPT: "noscript",
    s.STYLED: "br sup sub button source",
    s.LOWERED: "sub",
    s.UNSEEN: "title select textarea datalist rp rt video audio canvas object map dialog",
    s.FURNITURE: "nav footer",
    s.NOTE: "aside",
    s.BYLINE: "time",
    s.MAIN: "main article",
    s.CAPTION: "figcaption figure",
    s.CODE: "pre code",
    s.FORMULA: "math mjx-container",
}
_ATTRIBUTES = {
    s.CLASS: "class data-component data-testid",
    s.ID: "id",
    s.KEYWORD: "role itemprop rel property",
    s.STYLE: "style",
    s.HREF: "href",
    s.SIZE: "width height",
    s.TYPE: "type",
    s.HIDDEN: "hidden",
    s.FORMULA: "data-tex data-latex data-math data-mathml data-formula",
}
_VALUES = {
    s.HIDDEN: "display:none visibility:hidden left:-9999px left:-10000px text-indent:-9999px",
    s.STATE: "until-found",
    s.STYLED: "vertical-align:super vertical-align:sub",
    s.LOWERED: "vertical-align:sub",
    s.GUTTER: "user-select:none",
    s.FURNITURE: "navigation banner contentinfo search dialog alertdialog menu menubar toolbar tooltip",
    s.NOTE: "complementary",
    s.COMMENTS: "comment",
    s.BYLINE: "author datepublished datemodified publisher tag keywords",
    s.BODY: "articlebody reviewbody",
    s.MAIN: "main",
    s.TITLE: "headline canonical og:title og:url og:site_name",
    s.IMAGE: ".jpg .jpeg .png .gif .webp .avif .svg",
    s.ANCHOR: "http www.",
    s.CONTROL: "javascript:",
    s.FORMULA: "math/",
}
_BODIES = " ".join(
    f"{whole}{part}*"
    for whole in ("article", "post", "entry", "story", "news", "blog")
    for part in ("body", "content", "text", "txt", "view", "detail")
)
# `word*` may go on, and `=word` is a whole name. Dashes and underscores in a name are skipped.
_WORDS = {
    s.STATE: "has no with without is not show enable enabled disable after above below category tag format type",
    s.HIDDEN: """=hidden =hide =blind =invisible sronly screenreader* screenout visuallyhidden elementinvisible =irpm
        =irwa offscreen assistivetext skiplink* editsection headerlink =hashlink mathjaxpreview tooltiptext
        hovercard""",
    s.COMMENTS: """comment comments commentlist* commentform* commentbox* commentarea* disqus* =respond =reply
        =replies replylist replywrap replybox replycontent areareply cmt kommentar*""",
    s.FURNITURE: """related* relate recommend* recirc* breadcrumb* pankuzu newsletter* subscribe* signup* cookie*
        consent gdpr advert* adsense adsbygoogle adfit adslot* adunit* adbox* adwrap* adcontainer* dfp revenueunit*
        sponsor outbrain taboola promo promos popular* trending mostread* mostviewed* morestories readnext readalso
        alsoread pagination pager paging prevnext nextprev navbar navigation sharedaddy addthis* addtoany* sharethis*
        wpl yarpp* anothercategory postbtn oglink sticker authorbio* authorbox* authorinfo* aboutauthor abouttheauthor
        bio noprint nocontent cta footer login werbung anzeige* publicidad* tagcloud taglist""",
    s.SHARE: """ad ads share* sharing social* sns like likes follow reaction* rating postratings vote* print toolbar btn
        button*""",
    s.DOUBTFUL: """nav menu sidebar* side aside rail =widget =widgets widgetarea teaser* toc tags more next prev
        previous banner modal overlay links tools actions subscription search masthead hot rank* latest recent
        similar popup""",
    s.BYLINE: """byline* author* writer date dateline timestamp time pubdate published publishdate posted updated meta
        metadata postmeta* entrymeta* postinfo articleinfo tags categories category readingtime readtime profile
        avatar disclaimer disclosure kicker eyebrow""",
    s.CREDIT: "credit credits copyright attribution",
    s.BODY: f"{_BODIES} contentbody bodytext bodycopy markdownbody",
    s.MAIN: "=post =entry =article =content =main =story hentry maincontent",
    s.TITLE: "title* headline* subject tit",
    s.CAPTION: "caption* thumbcaption figure imagemeta imagedesc* imgdesc*",
    s.LEAD: """lead lede standfirst dek deck intro* summary subtitle subhead* excerpt abstract chapo perex teasertext
        epigraph bajada vorspann""",
    s.CODE: """codeview colorscriptercodetable filelinecontainer =syntaxhighlighter highlighttable lntable
        rougetable""",
    s.GUTTER: "gutter lineno linenos linenodiv linenumber =lnt =ln blobnum lnnumbers",
    s.FORMULA: """=katex =katexdisplay =mathjax =mathjaxdisplay =mathjaxsvg =mathjaxchtml mwemathelement mqmathmode
        =math =arithmatex mathjaxpreview""",
    s.STYLED: "=sup =superscript =subscript",
    s.LOWERED: "=subscript",
    s.ICON: "emoji smiley emoticon icon avatar gravatar",
}


def _trie(lists: Mapping[int, str], default: int) -> np.ndarray:
    """State 0 matches nothing, state 1 is the start, and case is ignored."""
    states, ends = {"": 1}, []
    for flags, words in lists.items():
        for written in words.split():
            word = written.strip("=*")
            for length in range(1, len(word) + 1):
                states.setdefault(word[:length], len(states) + 1)
            ends.append((states[word], s.PREFIX if "*" in written else s.NAME if "=" in written else default, flags))
    trie = np.zeros((len(states) + 1, s.NAME + 1), np.int64)
    for prefix, state in states.items():
        for letter in (prefix[-1], prefix[-1].upper()) if prefix else ():
            trie[states[prefix[:-1]], ord(letter)] = state
    for state, column, flags in ends:
        trie[state, column] |= flags
    return trie


TRIES = _trie(_TAGS, s.NAME), _trie(_ATTRIBUTES, s.NAME), _trie(_WORDS, s.WORD), _trie(_VALUES, s.NAME)
