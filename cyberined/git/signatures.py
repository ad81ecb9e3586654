"""Who has signed a commit."""

from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git
from cyberined.model.ids import Oid


async def is_signed_by(git: Git, commit: Oid, allowed_signers: Path) -> bool:
    """With an SSH key that the file lists."""
    strict = git.with_config(
        f"gpg.ssh.allowedSignersFile={allowed_signers}",
        # Else any key in the user's GnuPG keyring would do as well.
        "gpg.program=false",
        "gpg.openpgp.program=false",
        "gpg.x509.program=false",
        "gpg.minTrustLevel=fully",
    )
    return (await strict.run("verify-commit", commit, ok=ANY_EXIT)).code == 0
