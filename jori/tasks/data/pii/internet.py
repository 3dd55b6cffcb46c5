"""Patterns and validators for e-mail and IP addresses."""

import ipaddress

from jori.tasks.data.pii.rule import DOUBTFUL, Candidate, Rule, Span, any_of, compiled, contains

# E-mail addresses, told apart from the package versions, file names, remotes and code that also hold an @.

AT = r"(?:\\?@|%40| @ | ?[\[(](?:at|AT|골뱅이)[\])] ?| ?골뱅이 ?)"
DOT = r"(?:\.| ?[\[(](?:dot|DOT)[\])] ?| (?:dot|점|닷|쩜) )"
# The scan looks for the domain only: any word could begin a local part.
DOMAIN = (
    rf"{AT}(?:[A-Za-z0-9][A-Za-z0-9-]*{DOT})+[A-Za-z]{{2,}}"
    r"|(?: @|@ )(?:naver|gmail|daum|hanmail|kakao|nate)\.(?:com|net)"
    r"|@[가-힣]{2,12}\.(?:kr|com|한국)| (?:at|AT) [a-z]{2,20} (?:dot|DOT) (?:com|net|org)"
)
PROVIDER = any_of("naver gmail daum hanmail kakao nate hotmail 네이버 지메일 다음 한메일 카카오 네이트 핫메일 구글")
# Mistyped, or as it is said aloud.
LOOSE_DOMAIN = (
    rf"{AT} ?{PROVIDER} ?(?:[.,]|닷|점|쩜) ?(?:(?:com|net)\b|컴|콤|넷)"
    r"|@[a-z][a-z0-9-]+(?:,| \.)(?:com|co\.kr)\b"
)
LOCAL_PART = r"(?:\b[OoDd]')?\w(?:[\w.%+-]|\\_)*(?:\*{2,}\w{0,2})?$"
HANGUL_LOCAL_PART = r"(?:^|[ :(<\n])[가-힣]{2,4}$"
LOCAL_BYTES = 128

COMMON_DOMAIN = r"(?i)^.*[.\]) ](?:com|net|org|edu|gov|kr|io)\b"
FILE_ENDING = any_of("""
    png jpe?g gif svg webp ico bmp avif pdf js jsx mjs ts tsx css scss json html? xml ya?ml txt tgz gz zip jar rb
    java class service socket timer target patch lock local localdomain internal
""")
# A file, a package's version, an image's scale, or a member in camel case.
NOT_A_DOMAIN = rf"(?i:\.{FILE_ENDING}$)|^@(?:v?\d+\.[\dx]|\dx\.)|\.[A-Za-z]*(?:[a-z][A-Z]|[A-Z][a-z])[A-Za-z]*$"
# Kotlin's labels, as in `this@Outer.name`, and the account that every Git host uses.
NOT_A_PERSON = (b"this", b"super", b"return", b"git")
REMOTE_BEFORE = r"\b(?:ssh|scp|sftp) (?:-\w \S+ )*$|://$"
REMOTE_AFTER = r"^:(?:[~/]|[\w.-]+/)"


def validate_email(candidate: Candidate) -> Span | None:
    domain, before = candidate.value, candidate.before(LOCAL_BYTES)
    common = compiled(COMMON_DOMAIN).match(domain)
    local = local_part(before, may_be_hangul=bool(common) and domain.startswith(b"@"))
    # A spaced @ after a short name multiplies matrices.
    if not local or local in NOT_A_PERSON or (domain.startswith(b" @ ") and len(local) < 3):
        return None
    start, end = candidate.start - len(local), candidate.end
    if contains(NOT_A_DOMAIN, domain) and not (common and common.end() == len(domain)):
        if not common:
            return None
        # The next sentence follows without a space, or the address names a file.
        end = candidate.start + common.end()
    elif not common and (not domain.startswith((b"@", b"\\@")) or is_call(candidate)):
        return Span(start, end, DOUBTFUL)
    is_remote = contains(REMOTE_BEFORE, before[: -len(local)]) or contains(REMOTE_AFTER, candidate.after(40))
    return Span(start, end, DOUBTFUL if is_remote else "email")


def validate_loose_email(candidate: Candidate) -> Span | None:
    local = local_part(candidate.before(LOCAL_BYTES), may_be_hangul=False)
    return Span(candidate.start - len(local), candidate.end, "email") if local and local not in NOT_A_PERSON else None


def local_part(before: bytes, may_be_hangul: bool) -> bytes:
    match = compiled(LOCAL_PART).search(before) or (may_be_hangul and compiled(HANGUL_LOCAL_PART).search(before))
    return match.group().lstrip(b" :(<\n") if match else b""


def is_call(candidate: Candidate) -> bool:
    """As in `a@b.transpose()`. Hangul in the brackets is a remark on an address."""
    following = candidate.after(2)
    return following[:1] in (b"(", b"_") and following.isascii()


EMAIL_RULES = (Rule(DOMAIN, validate_email), Rule(LOOSE_DOMAIN, validate_loose_email))


# Public IP addresses, told apart from versions and section numbers.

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


def validate_ipv4(candidate: Candidate) -> Span | None:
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


def validate_ipv6(candidate: Candidate) -> Span | None:
    is_cut = contains(r"^:?[0-9A-Za-z]", candidate.after(2)) or contains(r"\b[0-9a-fA-F]{1,4}::?$", candidate.before(8))
    if is_cut:
        return None
    try:
        ipaddress.IPv6Address(candidate.value.decode())
    except ValueError:
        return None
    return candidate.span("ip")


IP_RULES = (Rule(IPV4, validate_ipv4), Rule(IPV6, validate_ipv6))
