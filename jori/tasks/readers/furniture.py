"""What surrounds a post on its page: navigation, sidebars, comments and sharing links."""

import re

from lxml.html import HtmlElement

_ROLES = {"navigation", "banner", "contentinfo", "complementary", "search", "dialog"}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NAMES = re.compile(
    "nav|navbar|navigation|menu|sidebar|footer|breadcrumbs?|share|sharing|sharedaddy|social|sns|related|teasers?|toc"
    "|pagination|pager|paging|tags|taglist|ads?|advert|advertisement|popular|recommended|newsletter|subscribe|another"
)
_WHOLE_NAMES = re.compile(
    r"(^|\s)((post|site|entry)[-_])?"
    r"(nav|navbar|navigation|menu|sidebar|footer|breadcrumbs?|share|related|pagination|toc|ads?)(\s|$)"
)
_COMMENTS = re.compile(
    r"(^|\s)((post|entry|article|area)[-_]+)?(comments|comments?[-_]?(list|area|respond|form|wrap|wrapper|section))(\s|$)"
)
_POST = re.compile(r"(^|\s)(post|entry|article)([-_]*(content|body|view|text))?(\s|$)")
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|gif|webp|avif)\b", re.IGNORECASE)
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_TEXT_TAGS = {"span", "a", "img", "em", "strong", "b", "i", "code", *_HEADINGS}
_WRAPPER_SHARE = 0.95
_LEAD_CHARS = 150  # more than a site's motto


def drop_furniture(page: HtmlElement, title: str) -> None:
    all_text = page.xpath("string-length(normalize-space(body))")
    for element in [element for element in page.iterfind("body//*") if _is_furniture(element, title, all_text)]:
        element.drop_tree()


def text_length(element: HtmlElement) -> int:
    return sum(len(text.strip()) for text in element.xpath(".//text()[not(parent::script or parent::style)]"))


def is_mostly_links(element: HtmlElement) -> bool:
    """A picture's link to its own large version does not count."""
    links = [link for link in element.xpath(".//a[@href] | .//button") if not _IMAGE_FILE.search(link.get("href", ""))]
    if length := text_length(element):
        return 2 * sum(map(text_length, links)) >= length
    return 2 * sum(len(link.findall(".//img")) for link in links if link.tag == "a") > len(element.findall(".//img"))


def is_in_post(element: HtmlElement) -> bool:
    return len(element.getparent().findall("p")) > 1 or any(
        above.tag == "article" or (above.tag not in ("body", "html") and _POST.search(_names(above).lower()))
        for above in element.iterancestors()
    )


def has_furniture_name(element: HtmlElement) -> bool:
    return any(_NAMES.fullmatch(word.lower()) for word in _WORDS.findall(_names(element)))


def _names(element: HtmlElement) -> str:
    return f"{element.get('class', '')} {element.get('id', '')}"


def _is_furniture(element: HtmlElement, title: str, all_text: float) -> bool:
    if element.tag == "noscript":  # beside a lazy image, it repeats that image
        before = element.getprevious()
        return (before is not None and before.tag == "img") or element.find(".//img") is None
    if element.tag in _TEXT_TAGS:
        return False
    if element.tag == "header":
        return not _heads_post(element, title)
    if element.tag == "aside":  # within a post, it holds notes
        return not is_in_post(element) or is_mostly_links(element)
    names = _names(element).lower()
    by_tag = element.tag == "nav" or (
        element.tag == "footer" and element.getparent().tag not in ("blockquote", "figure")
    )
    certain = by_tag or element.get("role") in _ROLES or _COMMENTS.search(names)
    if not (certain or has_furniture_name(element)) or element.xpath(".//main | self::main | self::article | .//h1"):
        return False
    if by_tag:
        return True
    # A theme may name the wrapper of the whole page after its sidebar.
    if element.xpath("string-length(normalize-space())") >= _WRAPPER_SHARE * all_text:
        return False
    # Within a post, a "menu" may be a restaurant's.
    return bool(certain or is_mostly_links(element) or (_WHOLE_NAMES.search(names) and not is_in_post(element)))


def _heads_post(header: HtmlElement, title: str) -> bool:
    """A site's header names the site, in a link to its home."""
    if is_in_post(header) or next(header.iterancestors("main"), None) is not None:
        return True
    if any(text_length(lead) > _LEAD_CHARS and not is_mostly_links(lead) for lead in header.iter("p")):
        return True
    heading = next(header.iter(*_HEADINGS), None)
    if heading is None or header.find(".//nav") is not None or heading.xpath(".//a[@href] | ancestor::a"):
        return False
    words = " ".join(heading.text_content().split())
    return header.getparent().tag != "body" or (bool(words) and title.startswith(words))
