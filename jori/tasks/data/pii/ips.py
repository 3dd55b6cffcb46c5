"""Public IP addresses, told apart from versions and section numbers."""

import ipaddress

from jori.tasks.data.pii.rule import DOUBTFUL, Candidate, Rule, Span, any_of, contains

OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
IPV4 = rf"\b{OCTET}(?:\.{OCTET}){{3}}\b"
HEXTET = "[0-9a-fA-F]{1,4}"
# Public addresses are all within 2000::/3.
IPV6 = rf"\b[23][0-9a-fA-F]{{3}}(?:(?::{HEXTET}){{7}}|(?::{HEXTET}){{1,6}}::(?:{HEXTET}(?::{HEXTET}){{0,5}})?)"

VERSION_WORD = any_of(r"""
    버전 버젼 빌드 펌웨어 릴리[스즈] 패치 업데이트 업그레이드 크롬 드라이버 섹션 그림 § version
    \b(?:v8|ver|rev|build|release|upgraded?|updated?|chrome|chromium|section|chapter|oid|jdk|sdk)\b
""")
VERSION_BEFORE = rf"(?i){VERSION_WORD}[^\n\d]{{0,24}}(?:[\d.]{{7,15}}[^\n\d]{{1,8}})?$|[a-z][-/]$|[=~><]=$|\$$"
VERSION_AFTER = (
    r"^(?:[-+][A-Za-z]|\.[A-Za-z]{2}|[절항장]| [절항장][^가-힣]"
    r"|`? ?(?:버전|버젼|릴리[스즈]|(?:으?로|이상으로) ?업(?:데이트|그레이드)))"
)
NETWORK_WORD = any_of(r"""
    (?:\b|_)ip(?:v4|s|num)?\b 아이피 주소 서버 접속 게이트웨이 dns host addr server \b(?:ping|ssh|inet|nslookup)\b
""")
NETWORK_BEFORE = rf"(?i){NETWORK_WORD}[^\n\d]{{0,16}}$|://$"
NAMED_VERSION = r"(?i)(?:버전|버젼|version)[^\n\d]{0,4}$"
NETWORK_AFTER = r"^(?::\d|/\d\d?\b|에서 접속| ?(?:IP|아이피))"
RESOLVERS = (b"8.8.8.8", b"8.8.4.4", b"9.9.9.9")


def is_public(octets: list[int]) -> bool:
    """The ranges set aside for documentation count as public: nothing in a text says that they are made up."""
    first, second, *_ = octets
    is_private = first == 10 or (first == 172 and 16 <= second < 32) or (first, second) == (192, 168)
    is_carrier_or_link_local = (first == 100 and 64 <= second < 128) or (first, second) == (169, 254)
    # From 224 on: multicast, reserved and most netmasks. The other netmasks end in three zeros.
    is_special = first in (0, 127) or first >= 224 or not any(octets[1:])
    return not (is_private or is_carrier_or_link_local or is_special)


def judge_ipv4(candidate: Candidate) -> Span | None:
    octets = [int(octet) for octet in candidate.value.split(b".")]
    if not is_public(octets) or contains(r"\d\.$", candidate.before(2)) or contains(r"^\.\d", candidate.after(2)):
        return None
    return candidate.span(DOUBTFUL if reads_as_version(candidate, octets) else "ip")


def reads_as_version(candidate: Candidate, octets: list[int]) -> bool:
    before, after = candidate.before(80), candidate.after(30)
    # A build's suffix outweighs the word in "Server VM (Zulu 8.40.0.25-CA-macosx)".
    if contains(NAMED_VERSION, before) or (octets[0] < 32 and contains("^[-+][A-Za-z]", after)):
        return True
    if contains(NETWORK_BEFORE, before) or contains(NETWORK_AFTER, after) or candidate.value in RESOLVERS:
        return False
    # Section numbers are small throughout, and versions at least in their first part and one more.
    is_small = max(octets) < 32 or (octets[0] < 14 and (octets[1] < 10 or octets[2] == 0))
    is_grouped_amount = contains(r"\.0\d\d", candidate.value) and octets[0] < 100
    if is_small or is_grouped_amount or contains(VERSION_AFTER, after):
        return True
    # "업데이트 요청: 211.234.108.77" is far from any version.
    return (octets[0] < 32 or octets[1] == 0) and contains(VERSION_BEFORE, before)


def judge_ipv6(candidate: Candidate) -> Span | None:
    is_cut = contains(r"^:?[0-9A-Za-z]", candidate.after(2)) or contains(r"\b[0-9a-fA-F]{1,4}::?$", candidate.before(8))
    if is_cut:
        return None
    try:
        ipaddress.IPv6Address(candidate.value.decode())
    except ValueError:
        return None
    return candidate.span("ip")


RULES = (Rule(IPV4, judge_ipv4), Rule(IPV6, judge_ipv6))
