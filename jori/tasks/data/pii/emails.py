"""E-mail addresses, told apart from the package versions, file names, remotes and code that also hold an @."""

from jori.tasks.data.pii.rule import DOUBTFUL, Candidate, Rule, Span, any_of, compiled, contains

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


def judge_email(candidate: Candidate) -> Span | None:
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


def judge_loose_email(candidate: Candidate) -> Span | None:
    local = local_part(candidate.before(LOCAL_BYTES), may_be_hangul=False)
    return Span(candidate.start - len(local), candidate.end, "email") if local and local not in NOT_A_PERSON else None


def local_part(before: bytes, may_be_hangul: bool) -> bytes:
    match = compiled(LOCAL_PART).search(before) or (may_be_hangul and compiled(HANGUL_LOCAL_PART).search(before))
    return match.group().lstrip(b" :(<\n") if match else b""


def is_call(candidate: Candidate) -> bool:
    """As in `a@b.transpose()`. Hangul in the brackets is a remark on an address."""
    following = candidate.after(2)
    return following[:1] in (b"(", b"_") and following.isascii()


RULES = (Rule(DOMAIN, judge_email), Rule(LOOSE_DOMAIN, judge_loose_email))
