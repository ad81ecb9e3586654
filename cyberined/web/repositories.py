"""The user's repositories, by the keys that stand for them in addresses."""

import os
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request

from cyberined.api.client import Client
from cyberined.api.inbox import labels_of
from cyberined.errors import UsageError
from cyberined.model.steps import key_of


def key_for(root: Path) -> str:
    return key_of(os.fsdecode(root))[:10]


def run_path(root: Path, run_id: str) -> str:
    return f"/runs/{key_for(root)}/{quote(run_id, safe='')}"


class Repositories:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._clients: dict[str, Client] = {}

    async def all(self) -> dict[str, Client]:
        """Look for them again. A known one keeps its client, and with that what it has read."""
        found = {key_for(one.repo.root): one for one in await Client.open_all(self._directory)}
        self._clients = {key: self._clients.get(key, one) for key, one in found.items()}
        return self._clients

    def label(self, root: Path) -> str:
        """Name a repository so that it can be told from the others of the same name."""
        return labels_of({root, *(one.repo.root for one in self._clients.values())})[root]

    async def of(self, request: Request) -> Client:
        """Return the repository that a request's path names."""
        return await self.get(request.path_params["repository"])

    async def get(self, key: str) -> Client:
        if client := self._clients.get(key) or (await self.all()).get(key):
            return client
        raise UsageError("there is no such repository", hint="It may have been moved or removed.")
