"""E-mail addresses and public IP addresses."""

import ipaddress
import string

from jori.tasks.pii.rule import DOUBTFUL, Candidate, Rule, Span, any_of, compiled, contains

# The scan looks for the domain only: every word could begin a local part.
DOMAIN = r"(?:\\?@|\[at\]|\(at\)| @ | \[at\] | \(at\) |골뱅이| 골뱅이 )(?:[A-Za-z0-9][A-Za-z0-9-]*(?:\.|\[dot\]|\(dot\)| \[dot\] ))+[A-Za-z]{2,}"
LOCAL_CHARACTERS = (string.ascii_letters + string.digits + "._%+-").encode()
LOCAL_BYTES = 128
COMMON_ENDING = r"(?i)[.\]) ](?:com|net|org|edu|gov|kr|io)$"
FILE_OR_MEMBER = any_of("""
    png jpe?g gif svg webp ico bmp avif pdf js jsx mjs ts tsx css scss json html? xml ya?ml txt tgz gz zip jar rb
    java class service socket timer target patch lock local localdomain internal
""")

OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"\b{OCTET}(?:\.{OCTET}){{3}}\b"
HEXTET = "[0-9a-fA-F]{1,4}"
# Public addresses are all within 2000::/3.
IPV6 = rf"\b[23][0-9a-fA-F]{{3}}(?:(?::{HEXTET}){{7}}|(?::{HEXTET}){{1,6}}::(?:{HEXTET}(?::{HEXTET}){{0,5}})?)"
UNROUTED = tuple(
    ipaddress.IPv4Network(network)
    for network in "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.168.0.0/16 224.0.0.0/3".split()
)
VERSION_BEFORE = (
    r"(?i)(?:버전|버젼|빌드|펌웨어|릴리[스즈]|패치|업데이트|업그레이드|크롬|섹션|그림|\b(?:v8|ver|rev|build|release|upgraded?|updated?|chrome|chromium|"
    r"section|chapter|oid|jdk|sdk)\b|version|§)[^\n\d]{0,24}(?:[\d.]{7,15}[^\n\d]{1,8})?$|[A-Za-z][-/_@]$|[=~><]=$"
)
VERSION_AFTER = r"^(?:[-.+][A-Za-z]|`? ?(?:버전|버젼|릴리[스즈]|(?:으?로|이상으로) ?업(?:데이트|그레이드))|[절항장])"
NETWORK_BEFORE = (
    r"(?i)(?:ip(?:v4)?\b|아이피|주소|서버|접속|dns|host|addr|ping|ssh|server|inet|nslookup)[^\n\d]{0,16}$|://$"
)


def judge_email(candidate: Candidate) -> Span | None:
    before, domain = candidate.before(LOCAL_BYTES), candidate.value
    local = before[len(before.rstrip(LOCAL_CHARACTERS)) :].lstrip(b".-+%")
    is_common = contains(COMMON_ENDING, domain)
    if (
        not local
        and is_common
        and domain.startswith(b"@")
        and (hangul := compiled("(?:^|[ :(<])[가-힣]{2,4}$").search(before))
    ):
        local = hangul.group().lstrip(b" :(<")
    if not local or local == b"git":
        return None
    ending = domain.rpartition(b".")[2]
    # Either `A@B.transpose()` or `user@Example.Org`.
    if not is_common and (
        not domain.startswith((b"@", b"\\@"))
        or candidate.after(1) in (b"(", b"_")
        or compiled(FILE_OR_MEMBER).fullmatch(ending.lower())
        or not (ending.islower() or ending.isupper())
        or contains(r"^@v?\d+\.\d*[.x]", domain)
    ):
        return None
    start = candidate.start - len(local)
    is_remote = contains(r"^:(?:[~/]|[\w.-]+/)", candidate.after(40)) or contains(
        r"(?:\bssh|\bscp|\bsftp) $|://$", before[: -len(local)][-8:]
    )
    return Span(start, candidate.end, DOUBTFUL if is_remote else "email")


def judge_ipv4(candidate: Candidate) -> Span | None:
    if contains(r"\d\.$", candidate.before(2)) or contains(r"^\.\d", candidate.after(2)):
        return None
    address = ipaddress.IPv4Address(candidate.value.decode())
    if any(address in network for network in UNROUTED):
        return None
    before = candidate.before(80)
    if contains(NETWORK_BEFORE, before) and not contains(r"(?i)(?:버전|version)[^\n\d]{0,4}$", before):
        return candidate.span("ip")
    first, second, third, _ = address.packed
    # Section numbers and most versions are small throughout.
    is_small = (
        first < 20
        and second < 20
        and (max(address.packed) < 32 or first < 10)
        and not contains(r"^:\d", candidate.after(2))
    )
    if is_small or contains(VERSION_BEFORE, before) or contains(VERSION_AFTER, candidate.after(30)):
        return candidate.span(DOUBTFUL)
    return candidate.span("ip")


def judge_ipv6(candidate: Candidate) -> Span | None:
    if contains(r"^:?[0-9A-Za-z]", candidate.after(2)) or contains(
        r"\b[0-9a-fA-F]{0,4}[0-9a-fA-F]::?$", candidate.before(8)
    ):
        return None
    try:
        ipaddress.IPv6Address(candidate.value.decode())
    except ValueError:
        return None
    return candidate.span("ip")


RULES = (Rule(DOMAIN, judge_email), Rule(IPV4, judge_ipv4), Rule(IPV6, judge_ipv6))
