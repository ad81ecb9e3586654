"""With `allowed_signers`, what is pushed counts only if one of them has signed it."""

from collections.abc import Sequence
from pathlib import Path

from cyberined.errors import UsageError
from cyberined.git.command import ANY_EXIT, Git
from cyberined.model.ids import Oid
from cyberined.model.settings import Trust


async def require_signature(
    git: Git, oid: Oid, trust: Trust, push_options: Sequence[str] = ()
) -> None:
    if trust.allowed_signers is None:
        return
    strict = git.with_config(
        f"gpg.ssh.allowedSignersFile={Path(trust.allowed_signers).expanduser()}",
        # Else any key in the user's GnuPG keyring would do as well.
        "gpg.program=false",
        "gpg.openpgp.program=false",
        "gpg.x509.program=false",
        "gpg.minTrustLevel=fully",
    )
    if (await strict.run("verify-commit", oid, ok=ANY_EXIT)).code:
        raise UsageError(
            "it is not signed by one of the allowed signers",
            hint="Set gpg.format to ssh and user.signingKey, and use `git commit-tree -S`.",
        )
    if push_options:
        raise UsageError("a signature does not cover push options", hint="Use trailers.")
