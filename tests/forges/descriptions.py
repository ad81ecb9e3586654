"""A pytest plugin that checks the loopback GitHub against GitHub's published descriptions.

docs/measurements.md has the commands. The descriptions are too large to install for each CI run.
"""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.forges.github import GitHubServer
from tests.project import need

_TYPES = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "object": dict,
    "array": list,
}
_CHECK_QUERIES = """
import { schema } from "@octokit/graphql-schema";
import { buildClientSchema, graphqlSync } from "graphql";
import { readFileSync } from "node:fs";

const types = buildClientSchema(schema.json, { assumeValid: true });
const typeResolver = (node) =>
  node.beforeCommit ? "RemovedFromMergeQueueEvent" : "PullRequestCommit";
const exchanges = JSON.parse(readFileSync(0));
console.log(JSON.stringify(exchanges.map(([{ query, variables }, { data }]) =>
  graphqlSync({
    schema: types, source: query, variableValues: variables, rootValue: data, typeResolver,
  })
)));
"""


def pytest_addoption(parser):
    parser.addoption("--octokit", type=Path, help="where npm has installed the descriptions")


@pytest.fixture(scope="session", autouse=True)
def _exchanges_are_as_described(request):
    exchanges, dispatch = [], GitHubServer.dispatch

    def recording(server, asked):
        exchanges.append((asked, reply := dispatch(server, asked)))
        return reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GitHubServer, "dispatch", recording)
        yield
    root = request.config.getoption("--octokit")
    path = root / "node_modules/@octokit/openapi/generated/api.github.com.json"
    description = Description(json.loads(path.read_text()))
    faults, queries = set(), []
    for asked, reply in exchanges:
        if asked.path == "/api/graphql":
            queries.append((asked.body, reply.body))
        else:
            faults.update(description.faults_of(asked, reply))
    assert not faults, "\n".join(sorted(faults))
    # A query that is run on its own reply gives that back, if the schema allows them both.
    command = [need("node"), "--input-type=module", "--eval", _CHECK_QUERIES]
    results = subprocess.check_output(command, cwd=root, input=json.dumps(queries), text=True)
    assert json.loads(results) == [reply for _, reply in queries]
    routes = {getattr(GitHubServer, name).route for name in dir(GitHubServer) if name[:3] == "on_"}
    used = {(one.method, one.path.removeprefix("/api/v3/")) for one, _ in exchanges}
    for method, pattern in routes:
        assert any(method == verb and pattern.fullmatch(path) for verb, path in used), pattern


class Description:
    """An OpenAPI description. The server may leave out any field, but invent none."""

    def __init__(self, document):
        self._document = document
        self._patterns = {path: _pattern_of(path) for path in document["paths"]}

    def faults_of(self, request, reply):
        method, paths = request.method.lower(), self._document["paths"]
        fitting = [
            path
            for path, pattern in self._patterns.items()
            if method in paths[path] and pattern.fullmatch(request.path.removeprefix("/api/v3"))
        ]
        if not fitting:
            yield f"{method} {request.path} is not described"
            return
        path = max(fitting, key=lambda path: (path.count("/"), -path.count("{")))
        operation, name = paths[path][method], f"{method} {path}"
        parameters = {one["name"]: one for one in map(self._at, operation.get("parameters", ()))}
        for key, value in request.query.items():
            if key not in parameters or value not in parameters[key]["schema"].get("enum", [value]):
                yield f"{name} takes no {key}={value}"
        if request.body:
            yield from self._faults(request.body, self._json_of(operation["requestBody"]), name)
        if reply.status < 400:
            if not (response := operation["responses"].get(str(reply.status))):
                yield f"{name} is never answered with {reply.status}"
            elif reply.status < 300:
                yield from self._faults(reply.body, self._json_of(response), f"reply to {name}")

    def _at(self, part):
        if "$ref" not in part:
            return part
        _, section, kind, name = part["$ref"].split("/")
        return self._document[section][kind][name]

    def _json_of(self, part):
        return self._at(part)["content"]["application/json"]["schema"]

    def _forms(self, schema):
        """List the plain schemas of which a value must fit one."""
        schema = self._at(schema)
        forms = [schema]
        groups = [[one] for one in schema.get("allOf", ())]
        for group in filter(None, [*groups, schema.get("oneOf"), schema.get("anyOf")]):
            forms = [
                form | one | {"properties": form.get("properties", {}) | one.get("properties", {})}
                for form in forms
                for choice in group
                for one in self._forms(choice)
            ]
        return forms

    def _faults(self, value, schema, where):
        return min((list(self._misfits(value, one, where)) for one in self._forms(schema)), key=len)

    def _misfits(self, value, schema, where):
        if value is None:
            if not schema.get("nullable"):
                yield f"{where} may not be null"
        elif not isinstance(value, _TYPES.get(schema.get("type"), object)):
            yield f"{where} is no {schema['type']}"
        elif value not in schema.get("enum", [value]):
            yield f"{where} may not be {value}"
        elif isinstance(value, list):
            for item in value:
                yield from self._faults(item, schema["items"], where)
        elif isinstance(value, dict):
            for key, field in value.items():
                known = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
                if isinstance(known, dict):
                    yield from self._faults(field, known, f"{where} .{key}")
                else:
                    yield f"{where} has no {key}"


def _pattern_of(path):
    with_slashes = re.sub(r"\{(path|branch)\}", ".+", path)
    return re.compile(re.sub(r"\{[^}]+\}", "[^/]+", with_slashes))
