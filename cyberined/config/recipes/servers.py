"""Commands that start this machine's PostgreSQL, Redis or MySQL as a container's image would."""

import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cyberined.config.recipes.containers import UNKNOWN, Container

# Debian, Red Hat and Homebrew keep these programs off PATH.
_OFF_PATH = (
    *("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "usr/sbin", "usr/libexec"),
    *("opt/homebrew/opt/*sql*/bin", "opt/homebrew/opt/mariadb*/bin"),
    *("usr/local/opt/*sql*/bin", "usr/local/opt/mariadb*/bin"),
    "Applications/Postgres.app/Contents/Versions/*/bin",
)
_ROOT = Path("/")


class Commands(NamedTuple):
    start: str
    ready: str | None = None
    load: str | None = None
    """Runs the SQL on its standard input."""


class Kind(NamedTuple):
    """A kind of server, for which a service's commands can be written."""

    title: str
    images: str
    """An expression for the last part of its images' names."""
    programs: tuple[str, ...]
    port: int
    commands: Callable[[Container, str, str], Commands]
    """Takes the container, the program, and the shell text for the port."""
    host: str = "localhost"


def _setting(container: Container, *names: str) -> str:
    """Return the first of the variables that has a known value of one line."""
    values = (container.variables.get(name, "") for name in names)
    return next((one for one in values if one and _is_usable(one)), "")


def _is_usable(value: str) -> bool:
    return value.isprintable() and not UNKNOWN.search(value)


def _postgres(container: Container, program: str, port: str) -> Commands:
    user = _setting(container, "POSTGRES_USER", "POSTGRESQL_USERNAME") or "postgres"
    database = _setting(container, "POSTGRES_DB", "POSTGRESQL_DATABASE") or user
    password = _setting(container, "POSTGRES_PASSWORD", "POSTGRESQL_PASSWORD")
    login = "--auth=trust"
    if password and _setting(container, "POSTGRES_HOST_AUTH_METHOD") != "trust":
        login = f"--auth=scram-sha-256 --pwfile=<(printf %s {shlex.quote(password)})"
    create = shlex.quote(f"CREATE DATABASE {_in_quotes(database, chr(34))}")
    lines = (
        "export PGDATA=$CYBERINE_SERVICE_DIR",
        f"{program} --no-sync -E UTF8 -U {shlex.quote(user)} {login}",
        f"echo {create} | postgres --single -F postgres" if database != "postgres" else "",
        f"exec postgres -F -k '' -p {port}",
    )
    client = shlex.join(["psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-U", user, "-d", database])
    return Commands(
        "\n".join(filter(None, lines)),
        f"pg_isready -h localhost -p {port}",
        f"PGPASSWORD={shlex.quote(password)} {client} -h localhost -p {port}",
    )


def _redis(container: Container, program: str, port: str) -> Commands:
    words = container.arguments
    password = _setting(container, "REDIS_PASSWORD") if "bitnami" in container.image else ""
    if "--requirepass" in words[:-1]:
        password = words[words.index("--requirepass") + 1]
    login = f" --requirepass {shlex.quote(password)}" if password and _is_usable(password) else ""
    options = "--bind 127.0.0.1 -::1 --save '' --dir \"$CYBERINE_SERVICE_DIR\""
    return Commands(f"{program} --port {port} {options}{login}")


def _mysql(container: Container, program: str, port: str) -> Commands:
    user, password, database, root_password = (
        _setting(container, f"MARIADB_{name}", f"MYSQL_{name}")
        for name in ("USER", "PASSWORD", "DATABASE", "ROOT_PASSWORD")
    )
    name, user = _in_quotes(database, "`"), "" if user == "root" else user
    statements = (
        database and f"CREATE DATABASE {name};",
        user and f"CREATE USER {_in_sql(user)} IDENTIFIED BY {_in_sql(password)};",
        user and database and f"GRANT ALL ON {name}.* TO {_in_sql(user)};",
        f"ALTER USER root@localhost IDENTIFIED BY {_in_sql(root_password)};",
    )
    place = '--no-defaults --datadir="$PWD/data"'
    if program == "mariadbd":
        client, own = "mariadb", "--character-set-server=utf8mb4 --innodb-log-file-size=16M"
        create = (
            f"mariadb-install-db {place} --innodb-log-file-size=16M "
            "--auth-root-authentication-method=normal --skip-test-db"
        )
    else:
        client, own = "mysql", "--mysqlx=0 --skip-log-bin"
        create = f"mysqld {place} --initialize-insecure"
    lines = (
        'cd "$CYBERINE_SERVICE_DIR"',
        "cat > init.sql <<'END'",
        *statements,
        "END",
        create,
        f'exec {program} {place} --init-file="$PWD/init.sql" --port={port} \\',
        f"  --bind-address=127.0.0.1 --socket= --innodb-flush-log-at-trx-commit=0 {own}",
    )
    login = [f"--password={root_password}", *([f"--database={database}"] if database else [])]
    load = f"{client} --no-defaults -h 127.0.0.1 -P {port} -u root {shlex.join(login)}"
    # The port opens before `init.sql` has run, but no client is answered until then.
    return Commands("\n".join(filter(None, lines)), None, load)


def _in_quotes(text: str, mark: str) -> str:
    return mark + text.replace(mark, mark * 2) + mark


def _in_sql(text: str) -> str:
    return _in_quotes(text.replace("\\", "\\\\"), "'")


_KINDS = (
    Kind("PostgreSQL", r"postgres(ql)?|postgis|pgvector", ("initdb",), 5432, _postgres),
    Kind("Redis", r"redis", ("redis-server", "valkey-server"), 6379, _redis),
    Kind("Valkey", r"valkey", ("valkey-server", "redis-server"), 6379, _redis),
    # To their clients, "localhost" means the Unix socket.
    Kind("MariaDB", r"mariadb", ("mariadbd", "mysqld"), 3306, _mysql, "127.0.0.1"),
    Kind("MySQL", r"mysql(-server)?", ("mysqld", "mariadbd"), 3306, _mysql, "127.0.0.1"),
)


def image_name(image: str) -> str:
    """Return an image's name without its registry, its owner and its tag."""
    return re.split(r"[:@]", UNKNOWN.sub("", image).rpartition("/")[2])[0].lower()


def kind_of(image: str) -> Kind | None:
    return next((kind for kind in _KINDS if re.fullmatch(kind.images, image_name(image))), None)


def installed(kind: Kind, image: str) -> tuple[str, Path | None] | None:
    """Find a program for the image. Return its name, and its directory if that is not on PATH."""
    for program in kind.programs:
        if path := shutil.which(program) or next(_off_path(program, image), None):
            directory = None if shutil.which(program) else Path(path).parent
            # MariaDB also installs its server under MySQL's name.
            is_mariadb = program == "mysqld" and Path(path).with_name("mariadbd").exists()
            return "mariadbd" if is_mariadb else program, directory
    return None


def _off_path(program: str, image: str) -> Iterator[str]:
    """Yield the copies of a program: that of the image's major version first, then the newest."""
    wanted = re.findall(r":(?:pg)?(\d+)", image)[-1:]

    def rank(path: Path) -> tuple[bool, list[int]]:
        numbers = re.findall(r"\d+", str(path.relative_to(_ROOT)))
        return numbers[:1] == wanted, [*map(int, numbers)]

    found = (path for place in _OFF_PATH for path in _ROOT.glob(f"{place}/{program}"))
    yield from map(str, sorted(found, key=rank, reverse=True))
