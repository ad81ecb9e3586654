"""Talking to another repository. Whatever the user's settings say, only what is named travels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from cyberined.git.command import Git
from cyberined.model.ids import Oid

_FETCH = (
    *("--quiet", "--no-tags", "--no-prune"),
    *("--no-write-fetch-head", "--no-recurse-submodules", "--stdin"),
)
_PUSH = ("--quiet", "--no-follow-tags", "--recurse-submodules=no")


@dataclass(frozen=True)
class Transport:
    git: Git
    remote: str

    async def refs(self, *patterns: str) -> dict[str, Oid]:
        listing = await self.git.text("ls-remote", "--refs", "--", self.remote, *patterns)
        return {
            ref: Oid(oid) for oid, ref in (line.split("\t") for line in listing.split("\n") if line)
        }

    async def fetch(self, *refspecs: str) -> None:
        lines = os.fsencode("".join(f"{refspec}\n" for refspec in refspecs))
        await self.git.run("fetch", *_FETCH, "--", self.remote, stdin=lines)

    async def push(self, *refspecs: str, options: Sequence[str] = ()) -> str:
        """What the other side's hooks said."""
        done = await self.git.run("push", *_PUSH, *options, "--", self.remote, *refspecs)
        return done.stderr.decode(errors="replace").strip()

    async def tracking_refspecs(self) -> list[str]:
        """Those by which a plain `git fetch` updates the remote-tracking branches."""
        key = f"remote.{self.remote}.fetch"
        refspecs = await self.git.look_up("config", "--get-all", key, ok=(0, 1))
        return [refspec for refspec in refspecs.split() if ":refs/remotes/" in refspec]


async def remotes_of(git: Git) -> list[str]:
    return (await git.look_up("remote")).split()
