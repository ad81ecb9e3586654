"""A network namespace for one job. pasta connects it to the outside, but not to the machine.

`holder.py` keeps the namespace, and each of the job's programs joins it through `nsenter`. What is
let through between the two loopbacks is relayed here, as engines name their endpoints only once
the job has begun, and a shell's servers appear at any time.
"""

import asyncio
import ctypes
import os
import re
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cyberined.sandbox import holder
from cyberined.sandbox.network import (
    AS_NOBODY,
    LOOPBACK,
    Network,
    OnPort,
    family_of,
    making_networks_ahead,
)
from cyberined.system.files import read_untrusted
from cyberined.system.process import Command, detach
from cyberined.system.tasks import Spares, all_of, in_thread
from cyberined.text import last_lines, one_line

_RESOLVER = "169.254.1.53"
"""The address in the namespace from which pasta passes queries on to the machine's resolver."""
_RESOLV_CONF = Path("/etc/resolv.conf")
_LOOPBACK_RESOLVER = re.compile(rb"^nameserver[ \t]+127\.\S+", re.MULTILINE)
_PASTA = (
    *("--config-net", "--quiet", "--foreground", "--no-map-gw"),
    *("-t", "none", "-u", "none", "-T", "none", "-U", "none"),
)
_END_WITH_LIFELINE = '{ read -r _ <"/dev/fd/$0"; kill -s KILL 0; } <&- & exec "$@"'
"""Runs a command, and kills its process group once the pipe that $0 names has no writer.

The holder ends with its channel, but until pasta has started it, pasta's child waits for a signal.
If pasta fails or is killed first, that child waits for ever. It is the first process of a PID
namespace, so only SIGKILL ends it.
"""
_START_SECONDS = 30
_POLL_SECONDS = 0.2
_FIRST_EPHEMERAL_PORT = 32768
_CHUNK_BYTES = 2**16
_SO_ATTACH_FILTER = 26
_SYN, _RST, _ACK = 0x02, 0x04, 0x10
_TCP_FLAGS_OFFSET = 13


class NetworkError(OSError):
    """No namespace could be made."""


class PrivateNetwork(Network):
    is_private = True

    def __init__(self, channel: socket.socket, pid: int, *, has_outside: bool) -> None:
        self._channel, self._proc, self.has_outside = channel, Path("/proc", str(pid)), has_outside
        self._sockets, self._tasks = ExitStack(), set[asyncio.Task[None]]()
        self._relayed, self._refused, self._accepted = set[int](), set[int](), set[int]()
        self._observers: list[socket.socket] = []
        self.service_ports = set[int]()
        """The ports of the job's own services, which never stand for the machine's."""

    @property
    def has_ended(self) -> bool:
        return not os.access(self._proc / "ns/net", os.F_OK)

    @property
    def entering(self) -> list[str]:
        """The arguments that go before a command, which then runs as root of the namespace."""
        user, net = (f"--{name}={self._proc}/ns/{name}" for name in ("user", "net"))
        return [shutil.which("nsenter") or "nsenter", user, net, "--preserve-credentials", "--"]

    def replaced_files(self) -> dict[Path, bytes]:
        """Return the job's resolv.conf by its path, if the machine's names a loopback resolver."""
        content = self.has_outside and _forwarding_resolv_conf()
        return {_RESOLV_CONF.resolve(): content} if content else {}

    def new_socket(self, address: str, kind: int = socket.SOCK_STREAM) -> socket.socket:
        self._channel.send(bytes([family_of(address), kind, socket.IPPROTO_TCP]))
        _, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not descriptors:
            raise OSError("the job's network gives no such socket")
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    async def let_through(self, urls: Iterable[str]) -> None:
        for addresses, port in filter(None, map(_local_endpoint, urls)):
            for address in () if port in self.service_ports else addresses:
                # An address that the namespace lacks is another machine's, and reached directly.
                with suppress(OSError):
                    self._relay(self, (address, port), Network(), addresses, port)
                    self._relayed.add(port)

    async def publish(self, on_port: OnPort) -> None:
        async def watch() -> None:
            known = set(self._relayed)
            while True:
                for port in sorted(listening_ports(self._proc) - known):
                    known.add(port)
                    if port < _FIRST_EPHEMERAL_PORT:  # the others are for a test's own use
                        on_port(port, self._publish(port))
                await asyncio.sleep(_POLL_SECONDS)

        self._spawn(watch())

    def _publish(self, port: int) -> int:
        with suppress(OSError):
            if port not in listening_ports():
                return self._relay(Network(), (LOOPBACK[0], port), self, LOOPBACK, port)
        return self._relay(Network(), (LOOPBACK[0], 0), self, LOOPBACK, port)

    def _relay(
        self, source: Network, at: tuple[str, int], to: Network, addresses: Sequence[str], port: int
    ) -> int:
        """Listen in one network, and pass each connection on to the other. Return the port."""

        async def pass_on(client: socket.socket) -> None:
            with client:
                if server := await to.connect(port, addresses):
                    with server, suppress(OSError):
                        for end in (client, server):
                            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        await all_of([_copy(client, server), _copy(server, client)])

        async def accept() -> None:
            while True:
                try:
                    client, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # such as a lack of descriptors, which passes
                    await asyncio.sleep(_POLL_SECONDS)
                else:
                    self._spawn(pass_on(client))

        listener = self._sockets.enter_context(source.new_socket(at[0]))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(at)
        listener.listen()
        listener.setblocking(False)
        self._spawn(accept())
        return int(listener.getsockname()[1])

    def observe_connections(self) -> None:
        """Note from now on which ports refuse a connection, as few programs say which one did."""
        for address in LOOPBACK:
            with suppress(OSError):  # there is no IPv6, or AppArmor forbids raw sockets
                raw = self._sockets.enter_context(self.new_socket(address, socket.SOCK_RAW))
                _pass_only_replies_to_connections(raw)
                raw.setblocking(False)
                self._observers.append(raw)
                asyncio.get_running_loop().add_reader(raw, self._read_replies)
                self._sockets.callback(asyncio.get_running_loop().remove_reader, raw)

    def _read_replies(self) -> None:
        for raw in self._observers:
            with suppress(BlockingIOError):
                while True:
                    packet, (sender, *_) = raw.recvfrom(_CHUNK_BYTES)
                    start = 4 * (packet[0] & 15) if raw.family == socket.AF_INET else 0
                    if ip_address(sender.partition("%")[0]).is_loopback:
                        is_accepted = packet[start + _TCP_FLAGS_OFFSET] & _SYN
                        port = int.from_bytes(packet[start : start + 2])
                        (self._accepted if is_accepted else self._refused).add(port)

    def unreached_ports(self) -> list[int]:
        """List the machine's open ports that the job tried, and on which it had no server."""
        self._read_replies()
        refused = self._refused - self._accepted - self.service_ports
        return sorted(refused & listening_ports()) if refused else []

    def has_tried_outside(self) -> bool:
        """Say whether a program wanted an address to which the namespace has no route."""
        with suppress(OSError):
            names, values = map(str.split, (self._proc / "net/snmp").read_text().splitlines()[:2])
            return values[names.index("OutNoRoutes")] != "0"
        return False

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        with self._sockets:
            await asyncio.gather(*self._tasks, return_exceptions=True)


def _forwarding_resolv_conf() -> bytes | None:
    """Return a resolv.conf that leads through pasta, if the first resolver is on loopback."""
    with suppress(OSError):
        content = _RESOLV_CONF.read_bytes()
        if re.findall(rb"(?m)^nameserver[ \t]+(\d+)\.", content)[:1] == [b"127"]:
            return _LOOPBACK_RESOLVER.sub(f"nameserver {_RESOLVER}".encode(), content)
    return None


def with_pasta() -> list[str]:
    """Return the arguments that run a command as root of a namespace with a way out."""
    if (pasta := shutil.which("pasta")) is None:
        raise NetworkError("pasta is not installed")
    # Started by root, pasta drops the capability that it needs to map root in the namespace.
    as_user = AS_NOBODY if os.getuid() == 0 else ()
    # With this option, Debian 12's pasta loses the answers to a job that asks the resolver itself.
    forward = ("--dns-forward", _RESOLVER) if _forwarding_resolv_conf() else ()
    # AppArmor's profile for pasta lets it start only programs in /usr/bin.
    return [*as_user, pasta, *_PASTA, *forward, "--", "/usr/bin/env"]


def with_loopback_only(bubblewrap: str) -> list[str]:
    """Return the arguments that run a command as root of a namespace with no way out."""
    as_root = ("--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "CAP_NET_RAW")
    return [bubblewrap, "--dev-bind", "/", "/", "--unshare-net", *as_root, "--"]


class _Holder:
    """The program that makes a namespace, with `holder.py` below it. Both end with this process."""

    def __init__(self, prefix: Sequence[str]) -> None:
        self._made_from = (prefix, _machines_network())
        with ExitStack() as stack:
            self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            stack.enter_context(self.channel).setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            with theirs, ExitStack() as passed_on:
                lifeline, held_end = os.pipe()
                passed_on.callback(os.close, lifeline)
                stack.callback(os.close, held_end)
                self._output = stack.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))
                shell = ("/bin/sh", "-c", _END_WITH_LIFELINE, str(lifeline))
                argv = [*shell, *prefix, sys.executable, "-IS", holder.__file__]
                command = Command(argv, Path("/"), os.environ, keep_open=[lifeline])
                try:
                    self._process = detach(command, self._output, stdin=theirs.fileno())
                except OSError as error:
                    raise NetworkError(f"{prefix[0]}: {error.strerror}") from None
            self._files = stack.pop_all()

    def is_as_new(self, prefix: Sequence[str]) -> bool:
        """Say whether it still runs, and one that started now would make the same namespace."""
        return self._process.poll() is None and self._made_from == (prefix, _machines_network())

    def wait_until_ready(self) -> int:
        """Return the holder's process id, which the kernel adds to its first message."""
        deadline = time.monotonic() + _START_SECONDS
        (poller := select.poll()).register(self.channel, select.POLLIN)
        # If pasta fails, a child of it may keep the channel open.
        while not poller.poll(50):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
        greeting, credentials, _, _ = self.channel.recvmsg(1, socket.CMSG_SPACE(12))
        if not greeting:
            raise self._failure()
        self.channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
        return int(struct.unpack("3i", credentials[0][2])[0])

    def close(self) -> None:
        self._kill()
        self._process.wait()

    def close_soon(self) -> None:
        """End it, without waiting the 30 ms that the kernel takes to remove pasta's device."""
        self._kill()
        asyncio.get_running_loop().run_in_executor(None, self._process.wait)

    def _kill(self) -> None:
        self._files.close()  # which ends the process group, even if pasta has been reaped
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _failure(self) -> NetworkError:
        self._output.seek(0)
        said = last_lines(self._output.read().decode(errors="replace"), 1)
        return NetworkError(one_line(said) or "it did not start")


def _machines_network() -> list[bytes]:
    """Return the resolvers, routes and addresses, which pasta reads only as it starts."""
    sources = (_RESOLV_CONF.resolve(), Path("/proc/net/route"), Path("/proc/net/if_inet6"))
    return [read_untrusted(path, _CHUNK_BYTES) for path in sources]


_unused = Spares(_Holder.close)
_MAX_UNUSED = 8
_REPLACE_AFTER_SECONDS = 0.5
"""Until then, jobs that start together need the processors."""


def _make_ahead(prefix: Sequence[str]) -> None:
    if len(_unused) < _MAX_UNUSED:
        with suppress(OSError, NetworkError):  # the next job tries for itself
            _unused.keep(_Holder(prefix))


@asynccontextmanager
async def private_network(
    prefix: Sequence[str], *, has_outside: bool
) -> AsyncIterator[PrivateNetwork]:
    """Make a namespace with the given program, or raise `NetworkError`. None serves two jobs."""
    if (started := _unused.take()) and not started.is_as_new(prefix):
        started.close_soon()
        started = None
    started = started or _Holder(prefix)
    try:
        pid = await in_thread(started.wait_until_ready)
        if has_outside and making_networks_ahead.get():
            asyncio.get_running_loop().call_later(_REPLACE_AFTER_SECONDS, _make_ahead, prefix)
        network = PrivateNetwork(started.channel, pid, has_outside=has_outside)
        async with aclosing(network):
            yield network
    finally:
        started.close_soon()


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, _CHUNK_BYTES):
        await loop.sock_sendall(sink, data)
    sink.shutdown(socket.SHUT_WR)


def _local_endpoint(url: str) -> tuple[Sequence[str], int] | None:
    """Return the addresses and the port of a URL that may be local. No name is resolved."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        if host in ("localhost", "0.0.0.0", "::") or host.endswith(".localhost"):
            return LOOPBACK, port
        if host == socket.gethostname().lower():  # Debian gives it an address of its own
            return (*LOOPBACK, "127.0.1.1"), port
        return [str(ip_address(host))], port
    return None


def _pass_only_replies_to_connections(raw: socket.socket) -> None:
    """Have the kernel drop every TCP packet that does not accept or refuse a connection."""
    # In classic BPF. Only over IPv4 does a raw socket get the IP header too.
    to_tcp_header = (0xB1, 0, 0, 0) if raw.family == socket.AF_INET else (0x01, 0, 0, 0)
    program = (
        to_tcp_header,
        (0x50, 0, 0, _TCP_FLAGS_OFFSET),  # load the flags
        (0x45, 0, 2, _ACK),  # without ACK, drop it
        (0x45, 0, 1, _SYN | _RST),  # with neither of these, drop it
        (0x06, 0, 0, _CHUNK_BYTES),  # pass
        (0x06, 0, 0, 0),  # drop
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    pointer = struct.pack("HP", len(program), ctypes.addressof(code))
    raw.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, pointer)


def listening_ports(process: Path = Path("/proc/self")) -> set[int]:
    """List the open TCP ports in the network of a process."""
    rows = (row for table in ("tcp", "tcp6") for row in _rows(process / "net" / table))
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}


def listening_sockets() -> set[Path]:
    """List the paths of the Unix sockets on which the machine's programs listen."""
    rows = _rows(Path("/proc/net/unix"), fields=8)
    return {Path(row[7]) for row in rows if row[3:4] == ["00010000"] and row[-1][0] == "/"}


def has_route() -> bool:
    """Say whether the machine itself can reach anything but its loopback."""
    over_ipv6 = (row for row in _rows(Path("/proc/net/ipv6_route")) if row[-1] != "lo")
    return bool(_rows(Path("/proc/net/route")) or any(over_ipv6))


def _rows(table: Path, fields: int = 0) -> list[list[str]]:
    with suppress(OSError):
        lines = os.fsdecode(table.read_bytes()).splitlines()[1:]
        return [line.split(maxsplit=fields - 1) for line in lines]
    return []
