import base64
import json
import string
import time

import pytest

from cyberined.redaction import Secrets
from tests.made_up import characters, private_key, token

WORD = characters(20)
UPPER = characters(16, alphabet=string.ascii_uppercase)


@pytest.mark.parametrize(
    "secret",
    [
        token(),
        "github_pat" + "_" + characters(82),
        "glpat" + "-" + characters(20),
        "npm" + "_" + characters(36),
        "sk-ant" + "-api03-" + characters(95),
        "xoxb" + "-1234567891-1234567891-" + characters(24),
        "AKIA" + UPPER,
        "AIza" + characters(35),
        "hf" + "_" + characters(34),
        f"eyJ{characters(30)}.eyJ{characters(50)}.{characters(43)}",
    ],
    ids=lambda secret: secret[:4],
)
@pytest.mark.parametrize("form", ["{}", 'k = "{}";', "Use {}.", "a\\n{}", "a\n+{}\n", "?t%3D{}&"])
def test_an_issued_token_is_redacted_wherever_it_stands(secret, form):
    assert Secrets().redact_text(form.format(secret)) == form.format("[redacted]")


@pytest.mark.parametrize(
    "form",
    [
        "//registry.acme.test/:_authToken={}\n",
        "_auth={}",
        "//acme.test/npm/:_password={}\n",
        "machine acme.test login me password {}\n",
        "machine acme.test\n  login me\n  password {}\n",
        "[pypi]\nusername = me\npassword = {}\n",
        "[own]\nrepository = https://acme.test/\nusername: me\npassword: {}\n",
        '{{"auths": {{"acme.test": {{"auth": "{}"}}}}}}',
        "https://me:{}@acme.test/x.git",
        "postgres://app:{}@localhost/app",
    ],
)
def test_so_is_a_stored_login(form):
    secrets, content = Secrets(), form.format(WORD).encode()

    assert secrets.remove(secrets.found_in(content), content).decode() == form.format("[redacted]")


@pytest.mark.parametrize(
    "quoted",
    [
        str,
        json.dumps,
        lambda key: "".join(f'  "{line}\\n" +\n' for line in key.splitlines()),
        lambda key: key.replace("\n", "\r\n"),
        lambda key: key[:200],
        lambda key: key[100:],
    ],
)
def test_no_line_of_a_private_key_survives(quoted):
    redacted = Secrets().redact_text(quoted(key := private_key(kind="OPENSSH ")))

    assert [line for line in key.splitlines()[1:-2] if line in redacted] == []


@pytest.mark.parametrize("before", ["", "#\n", "# a\n"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_nor_does_one_in_base64(encode, before):
    lines = encode((before + private_key()).encode()).decode().split()
    manifest = "data:\n  tls.key: |\n    {}\ntype: kubernetes.io/tls\n"

    redacted = Secrets().redact_text(manifest.format("\n    ".join(lines)))

    # A last line that is too short to be redacted holds only a part of the END marker.
    rest = lines[-1] if len(lines[-1].rstrip("=")) < 16 else "[redacted]"
    assert redacted == manifest.format("[redacted]\n    " * (len(lines) - 1) + rest)


@pytest.mark.parametrize(
    "text",
    [
        "AKIA" + "IOSFODNN7EXAMPLE",
        "aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY",
        "ghp_" + "x" * 36,
        "//registry.acme.test/:_authToken=${NPM_TOKEN}",
        "//registry.acme.test/:_authToken=YOUR_TOKEN_HERE",
        "machine acme.test login me password <password>",
        "[pypi]\nusername = __token__\npassword = ${PYPI_TOKEN}\n",
        "user = row[0]\nusername = name\npassword = getpass()\n",
        "user = row[0]\nusername = name\npassword = args.password\n",
        "connect(\n_auth=credentials,\nuse_auth=basic_login)",
        "postgres://user:password@db.acme.test/app https://me:changeme@acme.test",
        'f"postgres://{user}:{password}@{host}.acme.test" "amqp://%s:%(word)s@acme.test"',
        "postgres://app:app_local@db:5432/app",
        "task-" + characters(40) + " sk-proj-settings-for-the-spinner-and-the-like",
        f'if text.startswith("{private_key().splitlines()[0]}"): load_the_private_key_from(text)',
        private_key().replace("PRIVATE", "PUBLIC"),
        base64.b64encode(private_key().replace("PRIVATE", "PUBLIC").encode()).decode(),
        characters(50) + "AKIA" + UPPER,
    ],
    ids=lambda text: text[:12],
)
def test_examples_and_ordinary_code_hold_none(text):
    assert Secrets().found_in(text.encode()) == []


@pytest.mark.parametrize(
    "piece",
    ["a", "eyJ", "eyJ-", "machine a ", "]\n", "\n", "://a:", '"auths":{', "-----END A-----"],
)
def test_no_repetition_makes_the_search_slow(piece):
    began = time.process_time()

    Secrets().redact(f"PRIVATE KEY {piece * (200_000 // len(piece))}@".encode())

    assert time.process_time() - began < 2
