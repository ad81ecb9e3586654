"""The settings that only the user's own file may hold."""

import re
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cyberined.model.base import Value
from cyberined.model.settings import Seconds, Settings, ShellLine, TableName, lower_case


def _host_and_port(text: str) -> str:
    found = re.fullmatch(r"(?:[a-z0-9._-]+|\[[0-9a-f:]+\]):(\d{1,5})", text.strip().lower())
    if not (found and 0 < int(found[1]) < 2**16):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:7233")
    return found[0]


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _repository(text: str) -> str:
    # A remote's name or a relative path would mean something else in each folder.
    if not re.match(r"/|~/|\w[^/]*:.", text.strip()):
        raise ValueError("expected a git URL or an absolute path")
    return text.strip()


class Provider(Value):
    """An OpenAI-compatible endpoint. For a built-in one, what is left out keeps its default."""

    base_url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    api_key_env: str | None = None
    model: str | None = None


class Temporal(Value):
    """How drivers and workers reach each other."""

    address: Annotated[str, AfterValidator(_host_and_port)] = "127.0.0.1:7233"
    remote: Annotated[str, AfterValidator(_repository)]
    namespace: str = "default"
    client_cert: str | None = None
    client_key: str | None = None
    api_key_env: str | None = None
    server_ca: str | None = None
    server_name: str | None = None
    heartbeat_timeout: Annotated[Seconds, Field(ge=3)] = 60
    """By then the server has dropped the polls of a machine that died, which last a minute."""
    worker_timeout: Seconds = 60

    @property
    def uses_tls(self) -> bool:
        return bool(self.client_cert or self.api_key_env or self.server_ca)

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if bool(self.client_cert) != bool(self.client_key):
            raise ValueError("client_cert and client_key go together")
        if not (self.client_cert or self.api_key_env or _is_loopback(self.address)):
            raise ValueError(
                f"{self.address} is not on loopback, so it takes TLS: "
                "set client_cert and client_key, or api_key_env"
            )
        return self


class Trust(Value):
    """Where keys go and what is trusted: read from the user's file only, and never stored."""

    sandbox: Annotated[Literal["auto", "required", "off"], BeforeValidator(lower_case)] = "auto"
    writable: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    allowed_signers: str | None = None
    notify: ShellLine = None
    providers: dict[TableName, Provider] = Field(default_factory=dict)
    temporal: Temporal | None = None


class UserFile(Settings, Trust):
    """All that the user's own file may hold."""
