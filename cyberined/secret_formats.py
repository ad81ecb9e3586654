"""Recognising a secret by its content alone: issued tokens, private keys and stored logins.

A match is removed from a result, so only forms that ordinary code does not have are listed, and
nothing is judged by its entropy. The tokens' forms agree with the rules of gitleaks. No library is
used, as detect-secrets works line by line, and is too slow for every log and record.

These patterns scan about 65 MB a second. On the same machine, under load, detect-secrets 1.5.0 took
7.6 s for 200 kB. In 9,896 files of Python and npm packages the patterns matched seven, each for a
made-up password in documentation or a test.
"""

import base64
import re
from collections.abc import Iterator
from itertools import pairwise

# A short prefix could occur within a word or within base64, so it must start a word.
_WORD_START = rb"(?:(?<![A-Za-z0-9+/_-])|(?<=\\[nrt])|(?<=%3[AD])|(?<=^[+-]))"
# Each prefix, and what follows it.
_TOKENS = {
    rb"gh[pousr]_": rb"[A-Za-z0-9]{36,}",
    rb"github_pat_": rb"\w{60,}",
    rb"gl(?:pat|dt|rt|ptt|cbt|oas|soat|agent)-": rb"[\w-]{20,}(?:\.[\w.]{9,})?",
    rb"npm_": rb"[A-Za-z0-9]{36,}",
    rb"pypi-": rb"AgE[\w-]{50,}",
    rb"rubygems_": rb"[a-f0-9]{48}",
    rb"dckr_pat_": rb"[\w-]{27,}",
    rb"sk-(?:ant-[a-z]+\d\d|proj|svcacct|admin|or-v1)-": rb"[\w-]{32,}",
    rb"xox[abeprs]-": rb"\d+-[A-Za-z0-9-]{16,}",
    rb"xapp-\d-": rb"[A-Za-z0-9-]{30,}",
    rb"hooks\.slack\.com/services/": rb"T\w+/B\w+/\w{20,}",
    rb"[sr]k_live_": rb"[A-Za-z0-9]{20,}",
    rb"shp(?:at|ca|pa|ss)_": rb"[a-fA-F0-9]{32}",
    rb"SG\.": rb"[\w-]{22}\.[\w-]{43}",
    rb"GOCSPX-": rb"[\w-]{28}",
    rb"do[opr]_v1_|sntryu_": rb"[a-f0-9]{64}",
    rb"hv[sb]\.": rb"[\w-]{90,}",
    rb"AGE-SECRET-KEY-1": rb"[A-Z0-9]{58}",
    rb"lin_api_": rb"[A-Za-z0-9]{40}",
    rb"glsa_": rb"\w{41}",
    rb"PMAK-": rb"[a-f0-9-]{59}",
    rb"pplx-": rb"[A-Za-z0-9]{48}",
}
_TOKENS_WITH_SHORT_PREFIXES = {
    rb"A[KS]IA": rb"[A-Z0-9]{16}\b",
    rb"AIza": rb"[\w-]{35}(?![\w-])",
    rb"ya29\.": rb"[\w-]{50,}",
    rb"hf_": rb"[A-Za-z0-9]{34}\b",
    rb"gsk_": rb"[A-Za-z0-9]{52}\b",
    rb"xai-": rb"[A-Za-z0-9]{80}\b",
    rb"sk-": rb"[A-Za-z0-9]{32,}\b",
    rb"dapi": rb"[a-f0-9]{32}\b",
    rb"pul-": rb"[a-f0-9]{40}\b",
    rb"\w{14}\.atlasv1\.": rb"[\w=-]{60,}",
    rb"eyJ[\w-]{8,}+\.": rb"eyJ[\w-]{10,}+\.[\w-]{20,}",
}
_LONG, _SHORT = (
    b"|".join(b"(?:%s)%s" % row for row in table.items())
    for table in (_TOKENS, _TOKENS_WITH_SHORT_PREFIXES)
)
_TOKEN = re.compile(rb"(?m)%s|%s(?:%s)" % (_LONG, _WORD_START, _SHORT))
_PREFIXES = b"|".join([*_TOKENS, *_TOKENS_WITH_SHORT_PREFIXES])
# Finding the long words first, in a copy that has one letter for all, is ten times as fast.
_AS_ONE_LETTER = bytes(
    ord("a" if re.match(rb"[\w./-]", bytes([byte])) else " ") for byte in range(256)
)
_LONG_WORD = re.compile(b"a" * 20 + b"a*")
# The last two are from the examples in GitHub's documentation and on jwt.io.
_EXAMPLE = re.compile(
    rb"EXAMPLE|[Ee]xample|YOUR|[Yy]our|FAKE|[Ff]ake|DUMMY|[Dd]ummy|PLACEHOLDER|[Pp]laceholder"
    rb"|x{6}|X{6}|0{12}|_16C7e42F292c|\.eyJzdWIiOiIxMjM0NTY3ODkw"
)

_VALUE = rb"""["']?([^\s"'\\,;]{6,1024})"""
_ENCODED = rb"""["']?([\w+/=.~-]{8,4096})(?=["'\s\\]|$)"""
# Each starts with a literal, which `re` finds quickly.
_LOGINS = [
    re.compile(pattern)
    for pattern in (
        rb"_auth(?:(?<=[:\n]_auth)|(?<=^_auth))(?:Token)?=" + _ENCODED,  # .npmrc
        rb"/:_(?:authToken|auth|password) ?= ?" + _ENCODED,
        rb"""npmAuth(?:Token|Ident): (?=["']?[\w-]*\d)""" + _ENCODED,  # .yarnrc.yml
        rb"machine\s+\S+\s+(?:(?:login|account)\s+\S+\s+){1,2}password\s+" + _VALUE,  # .netrc
        rb"machine\s+\S+\s+password\s+" + _VALUE + rb"\s+login\s",
        rb"default\s+login\s+\S+\s+password\s+" + _VALUE,
        rb"\]\s*\n(?:[ \t]*(?:repository|username) ?[=:] ?[^\s(]+\s*\n){1,2}"  # .pypirc
        rb"[ \t]*password ?[=:] ?(?![\"']|\w+\.[\w.]+\s|\S*[(\[])" + _VALUE,
        rb'"auths":\s*\{[^\0]{0,2000}?"auth":\s*' + _ENCODED,  # Docker's config.json
        rb"""secret_access_key["']?\s*[=:]\s*["']?([A-Za-z0-9+/]{40})(?![\w+/])""",
        rb"""SECRET_ACCESS_KEY["']?\s*[=:]\s*["']?([A-Za-z0-9+/]{40})(?![\w+/])""",
        rb"AccountKey=(?!Eby8vdM02xNO)([A-Za-z0-9+/]{86}==)",  # Azure, but for its emulator
    )
]
_URL_LOGIN = re.compile(rb"""://([^\s/:@'"]{0,256}):([^\s/@'",\\]{6,1024})@([\w.-]*)""")
_PLACEHOLDER = re.compile(
    rb"(?i)(?:pass(?:word|wd|phrase)?|p(?:%40|4)ssw[o0]rd|pwd?|secret|token|key|test(?:ing)?|my"
    rb"|postgres|mysql|redis|root|admin|guest|user(?:name)?|super|top|db|dev|app|api|auth|access"
    rb"|npm|pypi|some|the|here|change|replace|me|it|foo|bar|sample|hunter2|s[e3][ck]r[e3i]t|a%20|[x*._-]"
    rb"|123(?:4(?:56?)?)?)++\d?|[$%]\w+%?|.*(?:\{.*\}|<.*>|\[.*\]|[$%]\(|\.\.\.).*|\$?[{<].*"
)
_PEM_MARKER = re.compile(rb"-----(BEGIN|END) ([A-Z0-9 ]{1,40})-----")
_BASE64_LINE = re.compile(rb"(?:\\[nr])*+\+?([A-Za-z0-9+/]{16,}=*)")
_MAX_KEY_BYTES = 16 * 1024
# "PRIVATE KEY" in base64, at each of the three offsets that it can have.
_ENCODED_MARKERS = (b"UFJJVkFURSBLRV", b"BSSVZBVEUgS0VZ", b"QUklWQVRFIEtFW")
_BASE64_BLOCK = re.compile(rb"(?:[A-Za-z0-9+/]{60,}+(?:\r?\n[ \t]*)?)++[A-Za-z0-9+/]*=*")
_DER_SEQUENCE = rb"\x30(?:[\x00-\x80]|\x81.|\x82..|\x83...)"
_STORE_STARTS = (
    _DER_SEQUENCE + rb"\x02\x01\x00\x02[\x41\x81\x82]",  # PKCS#1
    _DER_SEQUENCE + rb"\x02\x01[\x00\x01]" + _DER_SEQUENCE + rb"\x06.[\x2a\x2b\x60]",  # PKCS#8
    _DER_SEQUENCE + rb"\x02\x01\x01\x04[\x18\x1c\x20\x30\x40\x42]",  # SEC1
    _DER_SEQUENCE + rb"\x02\x01\x03" + _DER_SEQUENCE + rb"\x06\x09\x2a\x86\x48",  # PKCS#12
    # Encrypted PKCS#8 starts with the id of a password-based cipher, from PKCS#5 or PKCS#12.
    _DER_SEQUENCE * 2 + rb"\x06[\x09\x0a]\x2a\x86\x48\x86\xf7\x0d\x01(?:\x05|\x0c\x01)",
    rb"(?:\xfe\xed\xfe\xed|\xce{4})\0\0\0[\x01\x02]|\x03\xd9\xa2\x9a",  # Java, KeePass
    rb"PuTTY-User-Key-File-\d",
    rb'\s*\{\s*"version":\s*\d+,\s*"terraform_version":',
)
_STORE_START = re.compile(b"|".join(_STORE_STARTS), re.DOTALL)


def recognise(content: bytes) -> Iterator[bytes]:
    """Yield each secret in the content. A URL's password comes between its `:` and its `@`."""
    for word in _LONG_WORD.finditer(content.translate(_AS_ONE_LETTER)):
        tokens = _TOKEN.findall(content, word.start(), word.end() + 1)
        # A long name in snake case or with dashes may start as a token does.
        yield from (one for one in tokens if not (_EXAMPLE.search(one) or _is_name(one)))
    for pattern in _LOGINS:
        yield from (value for value in pattern.findall(content) if not is_placeholder(value))
    for user, password, host in _URL_LOGIN.findall(content):
        # A service on this machine or in a compose file mostly has a password for development.
        is_local = b"." not in host or host.startswith((b"127.", b"0.0.0.0"))
        if password != user and not is_placeholder(password):
            yield from [b":%s@" % password] if _is_random(password) or not is_local else []
    if b"PRIVATE KEY" in content:
        yield from _lines_of_private_keys(content)
    if any(marker in content for marker in _ENCODED_MARKERS):
        for block in filter(decoded_key_lines, _BASE64_BLOCK.findall(content)):
            yield from _BASE64_LINE.findall(block)


def starts_as_token(value: bytes) -> bool:
    """Say whether a variable's value starts as a token or a private key does.

    This asks less than `recognise`, as a token with a known prefix may have a new form, and a
    variable that is withheld needlessly is named, with the setting that hands it over.
    """
    is_like_one = re.match(rb"(?:%s)[\w.-]{17}|-----BEGIN [A-Z ]*PRIVATE KEY" % _PREFIXES, value)
    return bool(is_like_one or _TOKEN.match(value)) and not _is_name(value)


def starts_as_key_store(content: bytes) -> bool:
    """Say whether a file starts as a binary private key, a key store or Terraform's state."""
    return bool(_STORE_START.match(content))


def decoded_key_lines(encoded: bytes) -> list[bytes]:
    """Return the lines of the PEM private keys that base64 holds, as in a Kubernetes Secret."""
    digits = re.sub(rb"[^A-Za-z0-9+/]", b"", encoded)
    return list(_lines_of_private_keys(base64.b64decode(digits[: len(digits) // 4 * 4])))


def is_placeholder(value: bytes) -> bool:
    """Say whether a password only stands for one, as `changeme` and `${TOKEN}` do."""
    return bool(_PLACEHOLDER.fullmatch(value) or _EXAMPLE.search(value))


def _is_name(token: bytes) -> bool:
    return re.fullmatch(rb"[a-z]{1,15}(?:[_-][a-z]{1,15})+", token) is not None


def _is_random(value: bytes) -> bool:
    kinds = sum(bool(re.search(kind, value)) for kind in (rb"[a-z]", rb"[A-Z]", rb"\d"))
    return len(value) >= (12 if kinds == 3 else 24) and kinds > 1


def _lines_of_private_keys(content: bytes) -> Iterator[bytes]:
    """Yield the base64 of each key, however it is quoted. Output may be cut off at either end."""
    for before, after in pairwise([None, *_PEM_MARKER.finditer(content), None]):
        begins = before and before[1] == b"BEGIN" and b"PRIVATE KEY" in before[2]
        ends = after and after[1] == b"END" and b"PRIVATE KEY" in after[2]
        if begins or ends:
            body = content[before.end() if before else 0 : after.start() if after else None]
            lines = _BASE64_LINE.findall(
                body[:_MAX_KEY_BYTES] if begins else body[-_MAX_KEY_BYTES:]
            )
            # Code that only names the markers has no line as long as those of a key.
            full = [one for one in lines if len(one) >= (40 if begins and ends else 60)]
            if any(_is_random(one) and not _EXAMPLE.search(one) for one in full):
                yield from lines if begins and ends else full
