"""Secrets that nobody issued. They are made as the tests run, so that no scanner finds one here."""

import random
import string
import textwrap


def characters(length, seed=0, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(f"{length} {seed}").choices(alphabet, k=length))


def token(seed=0):
    return "ghp" + "_" + characters(36, seed)


def private_key(seed=0, kind="RSA "):
    lines = textwrap.wrap(characters(340, seed), 64)
    begin, end = (f"-----{word} {kind}PRIVATE KEY-----" for word in ("BEGIN", "END"))
    return "\n".join([begin, *lines, end, ""])
