"""In whose name a commit is made."""

import re
from typing import NamedTuple

from cyberined.git.command import ANY_EXIT, Git
from cyberined.text import storable


class Author(NamedTuple):
    name: str
    email: str

    def variables(self) -> dict[str, str]:
        return {
            "GIT_AUTHOR_NAME": self.name,
            "GIT_AUTHOR_EMAIL": self.email,
            "GIT_COMMITTER_NAME": self.name,
            "GIT_COMMITTER_EMAIL": self.email,
        }

    def settings(self) -> dict[str, str]:
        return {"user.name": self.name, "user.email": self.email}


CYBERINE = Author("cyberine", "cyberine@localhost")


async def user_of(git: Git) -> Author | None:
    found = re.match(r"(.*) <(.*)> ", await git.text("var", "GIT_AUTHOR_IDENT", ok=ANY_EXIT))
    return Author(*map(storable, found.groups())) if found else None
