"""`init` turns the services of a CI or a compose file into settings, which start real servers."""

import asyncio
import json
import tomllib
from pathlib import Path

import pytest
import tomlkit

from cyberined.config.recipes import application_tables, servers, suggested_settings
from cyberined.config.recipes.project import Project
from cyberined.git.command import Git
from cyberined.model.settings import Settings
from tests.project import need
from tests.trees import tree_of

WORKFLOW = ".github/workflows/ci.yml"
PYTHON = {"pyproject.toml": "[project]\nname = 'a'\n", "test_a.py": "import pytest"}


@pytest.fixture
def suggest(tmp_path, monkeypatch):
    """Return the settings for some files, and what they lack, on a machine with some programs."""

    def suggested(files, programs=("bin/initdb", "bin/redis-server", "bin/mariadbd")):
        for path in (tmp_path / "machine" / name for name in ("bin/git", *programs)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(need("git"))
        monkeypatch.setenv("PATH", str(tmp_path / "machine/bin"))
        monkeypatch.setattr(servers, "_ROOT", tmp_path / "machine")

        async def read():
            project = await Project.read(Git(tmp_path / "r"), tree_of(tmp_path / "r", files))
            return await suggested_settings(project, Settings())

        recipe, application = asyncio.run(read())
        written = tomllib.loads("\n".join(application_tables(application)))
        return Settings(**written, setup=recipe.setup, install=recipe.install), application.missing

    return suggested


def ports(settings):
    return {name: service.port for name, service in settings.services.items()}


def test_github_gives_the_services_variables_and_migrations_of_the_job_that_tests(suggest):
    workflow = """
env: {MODE: test, CI: true}
jobs:
  lint:
    services: {mysql: {image: mysql}}
    steps: [{run: ruff check .}]
  e2e:
    services: {mariadb: {image: mariadb}}
    steps: [{run: npx playwright test}]
  unit:
    strategy:
      matrix:
        db: [sqlite, postgres]
        include: [{db: sqlite, login: nobody}, {db: postgres, login: shop}]
    services:
      postgres:
        image: postgres:${{ inputs.version }}
        env: {POSTGRES_USER: "${{ matrix.login }}", POSTGRES_PASSWORD: 0123}
        ports: ["5433:5432"]
      cache: {image: "redis:7", ports: [6379/tcp]}
      search: {image: docker.io/library/elasticsearch@sha256:00}
    env:
      DB: ${{ matrix.db }}
      CACHE: redis://localhost:${{ job.services.cache.ports[6379] }}
      STRIPE_KEY: ${{ secrets.STRIPE }}
    steps:
      - run: sudo apt-get install libpq-dev && pip install -e .[test]
      - run: until pg_isready; do sleep 1; done
      - run: |
          ruff check .
          ./build-assets
          alembic upgrade head
      - {run: ./load, name: Seed the database, working-directory: a b, env: {ROWS: "1; 2"}}
      - {run: ./migrate-sqlite, if: "matrix.db == 'sqlite'"}
      - {run: ./migrate-old, if: "github.ref == 'x'"}
      - run: ./migrate --key ${{ secrets.KEY }}
      - {run: pytest, env: {PRICE: $5}}
      - run: ./migrate-production
"""
    extras = "[project.optional-dependencies]\ntest = []\npostgres = []\nmysql = []\n"
    files = {**PYTHON, "pyproject.toml": PYTHON["pyproject.toml"] + extras, WORKFLOW: workflow}

    settings, missing = suggest(files)

    assert ports(settings) == {"postgres": 5433, "cache": 6379}
    assert "-U shop" in settings.services["postgres"].command
    assert "printf %s 0123)" in settings.services["postgres"].command
    assert settings.env == {
        "MODE": "test",
        "DB": "postgres",
        "CACHE": "redis://localhost:6379",
        "PRICE": "$$5",
    }
    assert "'.[test,postgres]'" in settings.install
    assert settings.setup.splitlines() == [
        ". .venv/bin/activate",
        "alembic upgrade head",
        "(export ROWS='1; 2' && cd 'a b' && ./load)",
    ]
    causes = ("elasticsearch", "secrets.STRIPE", "./build-assets", "github.ref", "secrets.KEY")
    assert [cause in said for cause, said in zip(causes, missing, strict=True)] == [True] * 5


def test_gitlab_jobs_inherit_and_their_host_names_lead_to_this_machine(suggest):
    shared = """
.database: &database
  services: [postgres:16, {name: mariadb:11, alias: sql}]
  variables: {POSTGRES_DB: shop, POSTGRES_HOST: postgres, POSTGRES_USER: postgres}
.base:
  <<: *database
  before_script: ["psql -h postgres -U postgres -f schema.sql"]
"""
    pipeline = """
include: [{local: /ci/shared.yml}]
variables:
  DATABASE_URL: postgres://postgres:postgres@postgres/$POSTGRES_DB
  CACHE_DIR: $CI_PROJECT_DIR/cache
.seed: {script: [npm run db:seed]}
tests:
  extends: .base
  script:
    - export OLD_URL="mysql://root@sql:3306/${POSTGRES_DB}"
    - !reference [.seed, script]
    - npm test
"""
    settings, missing = suggest({".gitlab-ci.yml": pipeline, "ci/shared.yml": shared})

    assert ports(settings) == {"postgres": 5432, "sql": 3306}
    assert settings.env == {
        "DATABASE_URL": "postgres://postgres:postgres@localhost/shop",
        "OLD_URL": "mysql://root@127.0.0.1:3306/shop",
        "POSTGRES_DB": "shop",
        "POSTGRES_HOST": "localhost",
        "POSTGRES_USER": "postgres",
    }
    assert settings.setup == "psql -h localhost -U postgres -f schema.sql\nnpm run db:seed"
    assert missing == ["CACHE_DIR is not set, as $CI_PROJECT_DIR is not known here"]


COMPOSE = """
services:
  web:
    build: .
    depends_on: [db, Old.DB, queue]
    environment:
      - DB_HOST=db
      - DB_PASSWORD=${PASSWORD}
      - ARCHIVE_URL=postgres://u@Old.DB/a
      - DEBUG=1
  db:
    image: postgres
    environment: {POSTGRES_PASSWORD: $PASSWORD, POSTGRES_DB: "${NAME:-shop}"}
    ports: ["127.0.0.1:15432:5432"]
    volumes: ["./sql:/docker-entrypoint-initdb.d"]
  Old.DB: {image: postgres}
  queue: {image: valkey/valkey, command: valkey-server --requirepass "open sesame"}
  proxy: {image: traefik}
"""


def test_a_compose_file_gives_what_the_projects_own_container_needs(suggest):
    files = {"compose.yaml": COMPOSE, ".env.example": "PASSWORD='pw' # yours\n"}
    files |= {"sql/1.sql": "", "sql/2.sh": "", "compose.prod.yml": "services: {a: {image: mysql}}"}

    settings, missing = suggest(files)

    assert ports(settings) == {"db": 5432, "old-db": "any", "queue": 6379}
    assert settings.env == {
        "DB_HOST": "localhost",
        "DB_PASSWORD": "pw",
        "ARCHIVE_URL": "postgres://u@localhost:${CYBERINE_PORT_OLD_DB}/a",
    }
    assert settings.services["queue"].command.endswith("--requirepass 'open sesame'")
    assert settings.setup.startswith("PGPASSWORD=pw psql ")
    assert settings.setup.endswith("-d shop -h localhost -p $CYBERINE_PORT_DB < sql/1.sql")
    assert ["sql/2.sh" in said for said in missing] == [True]


def test_a_job_that_starts_the_compose_file_gives_its_steps(suggest):
    steps = ["docker compose up -d db", "make migrate", "make test"]
    workflow = json.dumps({"jobs": {"a": {"steps": [{"run": step} for step in steps]}}})
    compose = "services: {db: {image: postgres, ports: ['5544:5432']}}"

    settings, missing = suggest({WORKFLOW: workflow, "docker-compose.yml": compose})

    assert (ports(settings), settings.setup, missing) == ({"db": 5544}, "make migrate", [])


def test_a_server_is_found_off_path_in_the_images_version_or_is_said_to_be_missing(suggest):
    compose = "services: {db: {image: 'postgres:15-alpine'}, cache: {image: redis}}"
    programs = [f"usr/lib/postgresql/{version}/bin/initdb" for version in (9, 15, 16)]

    settings, missing = suggest({"compose.yml": compose}, programs)

    assert ports(settings) == {"db": 5432}
    assert Path(settings.env["PATH"].removeprefix("$PATH:")).parts[-2:] == ("15", "bin")
    assert ["Redis, which is not installed" in said for said in missing] == [True]


BOMB = "a0: &a0 {script: [x]}\n" + "".join(
    f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}], extends: [a{n - 1}, a{n}], "
    f"before_script: [*a{n - 1}, *a{n - 1}]}}\n"
    for n in range(1, 60)
)


@pytest.mark.parametrize(
    "text",
    [
        "a: [b",
        "- services",
        "services: [a]\njobs: [b]",
        "services: {a: , b: [c], ? [d] : e, f: {image: [redis], ports: {a: b}, volumes: 1}}",
        "jobs: {a: {services: {b: {image: {c: d}}}, steps: {run: [x]}, strategy: {matrix: x}}}",
        "a: &a {services: [*a, {name: []}], script: *a, variables: [b]}",
        BOMB,
    ],
    ids=range(7),
)
def test_a_file_that_makes_no_sense_gives_no_service(suggest, text):
    settings, _ = suggest(dict.fromkeys((WORKFLOW, ".gitlab-ci.yml", "compose.yml"), text))

    assert not settings.services


AWKWARD = """a'b"c`d $(touch x) \\e'''"""
CLIENTS = {
    "postgres": (
        ("psql",),
        {"POSTGRES_USER": "a user", "POSTGRES_PASSWORD": AWKWARD, "POSTGRES_DB": 'a "b'},
        'PGPASSWORD=$WORD psql -h localhost -U "a user" \'a "b\' -c "$1"',
    ),
    "mariadb": (
        ("mariadb",),
        {"MYSQL_USER": "a'user", "MYSQL_PASSWORD": AWKWARD, "MYSQL_DATABASE": "a`b"},
        'mariadb --no-defaults -h 127.0.0.1 -u "a\'user" "-p$WORD" \'a`b\' -e "$1"',
    ),
}


@pytest.mark.parametrize("image", CLIENTS)
def test_the_written_entry_starts_a_real_server_with_the_files_login(project, image):
    programs, variables, client = CLIENTS[image]
    project.needs_sandbox()
    for program in ("redis-server", *programs):
        need(program)
    steps = [{"run": "./migrate"}, {"run": "make test", "env": {"WORD": AWKWARD}}]
    services = {"db": {"image": image, "env": variables}, "cache": {"image": "redis"}}
    project.commit(
        {
            WORKFLOW: json.dumps({"jobs": {"a": {"services": services, "steps": steps}}}),
            "sql": f"#!/bin/sh\n{client}\n",
            "migrate": "#!/bin/sh\n./sql 'create table items (a int)'\n",
            "Makefile": "test:\n\t./sql 'select * from items'\n\t! WORD=wrong ./sql 'select 1'\n"
            "\tbash -c 'exec 3<>/dev/tcp/localhost/6379; echo PING >&3; head -1 <&3 | grep PONG'\n",
        }
    )

    said = project.cli("init").stdout
    findings = project.json("doctor", code=None)

    assert "every job gets db, cache" in said
    assert findings[-1]["detail"].startswith("passes"), findings[-1]["detail"]
    assert "services" not in {finding["subject"] for finding in findings}


def test_doctor_gives_the_entries_that_a_hand_written_file_lacks(project):
    project.add_program("redis-server", "#!/bin/sh\n")
    project.add_program("initdb", "#!/bin/sh\n")
    compose = "services: {db: {image: postgres}, cache: {image: redis}}"
    own = 'check = "true"\n[services.mine]\ncommand = "./start-database"\nport = 5432\n'
    project.commit({"compose.yml": compose, "cyberine.toml": own})

    def advice():
        findings = project.json("doctor", "--quick", code=None)
        return [one["remedy"] for one in findings if one["subject"] == "services"]

    (remedy,) = advice()
    project.commit({"cyberine.toml": own + remedy.partition("\n")[2]})

    written = tomllib.loads((project.path / "cyberine.toml").read_text())
    assert ports(Settings(**written)) == {"mine": 5432, "cache": 6379}
    assert advice() == []


def test_a_test_databases_password_is_not_taken_for_a_secret(project):
    url = "postgres://postgres:postgres@localhost/app postgres://shop:sesame@localhost/shop"
    service = {"command": f"echo {url}; sleep 600", "ready": "true"}
    env = {"DATABASE_URL": url, "DB_PASSWORD": "sesame"}
    project.write({"cyberine.toml": tomlkit.dumps({"env": env, "services": {"db": service}})})
    project.engine("a", 'echo "$DATABASE_URL $DB_PASSWORD" > seen')

    project.run("--fleet=a", "--check=grep sesame@ seen")

    assert project.read("seen") == f"{url} sesame\n"


@pytest.mark.parametrize("how", ["command: -p 25433", "environment: {PGPORT: 25433}"])
def test_a_server_that_is_told_its_port_keeps_that(suggest, how):
    compose = f"""
services:
  web: {{build: ., environment: {{DBHOST: "db:25433"}}, depends_on: [db]}}
  db:
    image: postgres
    {how}
"""

    settings, _ = suggest(PYTHON | {"compose.yml": compose})

    assert (ports(settings), settings.env["DBHOST"]) == ({"db": 25433}, "localhost:25433")
