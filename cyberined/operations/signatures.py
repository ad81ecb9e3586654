"""With `allowed_signers`, what is pushed counts only if one of them has signed it."""

from collections.abc import Sequence

from cyberined.errors import UsageError
from cyberined.git.command import Git
from cyberined.git.signatures import is_signed_by
from cyberined.model.ids import Oid
from cyberined.model.trust import Trust
from cyberined.system.folders import user_path


async def require_signature(
    git: Git, oid: Oid, trust: Trust, push_options: Sequence[str] = ()
) -> None:
    if trust.allowed_signers is None:
        return
    if not await is_signed_by(git, oid, user_path(trust.allowed_signers)):
        raise UsageError(
            "it is not signed by one of the allowed signers",
            hint="Set gpg.format to ssh and user.signingKey, and use `git commit-tree -S`.",
        )
    if push_options:
        raise UsageError("a signature does not cover push options", hint="Use trailers.")
