"""Recognising secrets, and removing them from whatever is stored or sent."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from cyberined.secret_formats import is_placeholder, recognise, starts_as_token

REDACTED = b"[redacted]"

_CREDENTIAL_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASS(WOR)?D|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)KEY)(_|$)"
    r"|(^|_)(KEYS?|PASS|PW|PAT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK|JWT|BEARER)(_|$)"
    r"|._PWD$|^(BW|OP)_SESSION|SSHPASS"
)
# A variable with such a name describes a credential, and does not hold one.
_DESCRIPTIVE_NAME = re.compile(
    r"^GIT_CONFIG_KEY_|(^|_)(PUBLIC|PUBLISHABLE)_|(?<!WEBHOOK)_UR[LI]$"
    r"|_(FILE|PATH|DIR|SOCK|NAME|TYPE|METHOD|MODE|HELPER|HOST|DOMAIN|ENDPOINT|USER(NAME)?)$"
    r"|_(PREFIX|PROVIDER|BACKEND|ALGORITHM|ISSUER|AUDIENCE|TTL|TIMEOUT|LENGTH|ENV|REGION)$"
)
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|none|null|\d{0,5}")
_PATH = re.compile(r"(~|\.{1,2})?/[\w .@~/-]*")
# Narrower than `is_placeholder`, as the user has really set these values as credentials.
_PLACEHOLDER = re.compile(
    r"(?i)password|postgres|root|admin|guest|secret|test(ing)?|example|dummy|changeme|x+|\*+"
    r"|\$\{?\w+\}?|<.*>|\[redacted\]"
)
_URL_PASSWORD = re.compile(rb"(://[^\s/:@'\"]{0,256}:)([^\s/@'\"]{1,1024})(?=@)")
_URL_TOKEN = re.compile(r"https?://([^\s/:@]{20,1024})(?::[^\s/@]*)?@")
_URL_PARAMETER = re.compile(r"[?&;]([\w-]{1,64})=([^\s&;]+)")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,128})["']?[ \t]*[=:][ \t]*(?:"([^"]*)"|'([^']*)'|([^\s"'{\[]\S*))"""
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----([\s\w+/=:,\\]*)")
_KEY_LINE = re.compile(rb"[A-Za-z0-9+/]{16,}=*")
_KEY_LINES = re.compile(rb"(?:(?:[\w-]+: .*|[A-Za-z0-9+/=]*)\r?\n)*+")
_MIN_LENGTH = 8
_MIN_WORD_LENGTH = 16
_PREFIX_BYTES = 3
_ELLIPSIS = b"..."
_MIN_FRAGMENT, _MAX_FRAGMENT = 6, 256


def without_login(url: str) -> str:
    """Remove the login from an HTTP URL. Other URLs stay, as ssh needs its user's name."""
    return re.sub(r"^(https?://)[^/]*@", r"\1", url)


def is_credential(name: str, value: str) -> bool:
    """Say whether a variable or a setting looks as if it holds a credential."""
    if starts_as_token(value.encode(errors="replace")):
        return True
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).upper()
    if not _CREDENTIAL_NAME.search(words) or _DESCRIPTIVE_NAME.search(words):
        return False
    # A key in base64 may start with a slash too.
    is_path = _PATH.fullmatch(value) and (re.search(r"[. ]|^/[a-z]+/", value) or value[0] != "/")
    return not (is_path or _SWITCH.fullmatch(value))


class Fingerprint(NamedTuple):
    """Enough to recognise a secret in a file, and too little to use it."""

    prefix: str
    length: int
    sha256: str


class Secrets:
    """The secret values that a process or job knows. Others are recognised by their form."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._replacements: dict[bytes, bytes] = {}
        self._fingerprints: set[Fingerprint] = set()
        for value in values:
            self.add("", value)

    def add(self, name: str, value: str) -> None:
        """Add one credential, as it stands and in the encodings in which programs print it."""
        if _PLACEHOLDER.fullmatch(value):
            return
        if not _is_distinctive(value):
            # Replacing a short value or a plain word everywhere would damage ordinary text.
            for form in ("{}={}", '{}="{}"', "{}='{}'", "{}: {}") if name else ():
                self._replace(form.format(name, value), form.format(name, REDACTED.decode()))
            return
        lines = [line.strip() for line in re.split(r"\n|\\n", value)]
        long_lines = (line for line in lines if len(line) >= _MIN_WORD_LENGTH and line[0] != "-")
        raw = os.fsencode(value)
        encoded = (json.dumps(value)[1:-1], quote(raw, safe=""), base64.b64encode(raw).decode())
        for form in (value, *encoded, *long_lines):
            self._replace(form, REDACTED.decode())

    def add_variables(self, variables: Mapping[str, str]) -> Self:
        """Add the values that look like credentials, and the passwords in URLs."""
        for name, value in variables.items():
            if is_credential(name, value):
                self.add(name, value)
            self._add_urls(value)
        return self

    def add_file(self, name: str, text: str) -> None:
        """Add the secrets of a settings file (dotenv, JSON, YAML, TOML or INI) or a key file."""
        for key, *values in _ASSIGNMENT.findall(text):
            self.add_variables({key: "".join(values)})
        for body in _PRIVATE_KEY.findall(text):
            self.add("", body.strip())
        self._add_urls(text)
        if len(words := text.split()) == 1 and "=" not in words[0].rstrip("="):
            self.add_variables({name: words[0]})

    def add_fingerprints(self, fingerprints: Iterable[Fingerprint]) -> None:
        """Add secrets that only an earlier process had in its environment."""
        self._fingerprints.update(fingerprints)

    def fingerprints(self) -> list[Fingerprint]:
        return [
            Fingerprint(value[:_PREFIX_BYTES].hex(), len(value), hashlib.sha256(value).hexdigest())
            for value, replacement in self._replacements.items()
            if replacement == REDACTED and len(value) >= _MIN_WORD_LENGTH
        ]

    def found_in(self, content: bytes) -> list[bytes]:
        found = [value for value in self._replacements if content.find(value) >= 0]
        for prefix, length, digest in self._fingerprints:
            at = -1
            while (at := content.find(bytes.fromhex(prefix), at + 1)) >= 0:
                if hashlib.sha256(value := content[at : at + length]).hexdigest() == digest:
                    found.append(value)
                    break
        return [*found, *set(recognise(content))]

    def remove(self, values: Iterable[bytes], content: bytes) -> bytes:
        """Replace just these values. A file may hold other URLs with passwords, as test data."""
        for value in sorted(values, key=len, reverse=True):  # one may contain another
            is_in_url = value.startswith(b":") and value.endswith(b"@")
            usual = b":%s@" % REDACTED if is_in_url else REDACTED
            content = content.replace(value, self._replacements.get(value, usual))
        return content

    def redact(self, output: bytes) -> bytes:
        """Replace every secret, and the password of any URL but an example."""
        output = self.remove(self.found_in(output), output)
        if _ELLIPSIS in output:
            output = self.remove(self._shortened_in(output), output)
        return _URL_PASSWORD.sub(_without_password, output) if b"@" in output else output

    def redact_text(self, text: str) -> str:
        return self.redact(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def _shortened_in(self, output: bytes) -> Iterator[bytes]:
        """Yield the ends of secrets that a test runner has shortened, as in `abc...xyz`."""
        for value in (value for value, new in self._replacements.items() if new == REDACTED):
            if value[:_MIN_FRAGMENT] in output or value[-_MIN_FRAGMENT:] in output:
                for size in range(_MIN_FRAGMENT, min(len(value), _MAX_FRAGMENT)):
                    if value[:size] + _ELLIPSIS in output:
                        yield value[:size]
                    if _ELLIPSIS + value[-size:] in output:
                        yield value[-size:]

    def _add_urls(self, text: str) -> None:
        for start, found in _URL_PASSWORD.findall(os.fsencode(text)):
            user, password = os.fsdecode(start[3:-1]), os.fsdecode(found)
            if password == user or _PLACEHOLDER.fullmatch(password):
                continue
            self._replace(f":{password}@", f":{REDACTED.decode()}@")
            self.add("", password)
            self.add("", unquote(password))
        for token in _URL_TOKEN.findall(text):
            self.add("", token)
        for name, value in _URL_PARAMETER.findall(text):
            if is_credential(name, value):
                self.add(name, value)

    def _replace(self, value: str, replacement: str) -> None:
        self._replacements[os.fsencode(value)] = os.fsencode(replacement)


class OpenKey:
    """Redacts the lines of a private key that a program prints one at a time."""

    def __init__(self) -> None:
        self._is_open = False

    def redact(self, piece: bytes) -> bytes:
        if self._is_open and (rest := _KEY_LINES.match(piece)):
            self._is_open = rest.end() == len(piece)
            piece = _KEY_LINE.sub(REDACTED, rest[0]) + piece[rest.end() :]
        if (at := piece.rfind(b"-----BEGIN ")) >= 0:
            self._is_open = b"PRIVATE KEY" in piece[at : at + 60] and b"-----END" not in piece[at:]
        return piece


def _without_password(login: re.Match[bytes]) -> bytes:
    return login[0] if is_placeholder(login[2]) else login[1] + REDACTED


def _is_distinctive(value: str) -> bool:
    is_word = value.isalpha() and value.islower()
    return len(value) >= (_MIN_WORD_LENGTH if is_word else _MIN_LENGTH)
