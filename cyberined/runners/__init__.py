"""The test runners: recognising them, and reading their results for each test.

pytest and unittest are read through a `sitecustomize` on `PYTHONPATH`, Node's runners through
`NODE_OPTIONS=--require`, cargo and Go through wrappers on `PATH`, ctest from the check's output,
and Maven and Gradle from their JUnit files. A check gives no results for single tests if its
runner:

- crashed before it had reported;
- runs in a container, in an emptied environment, or under `python -I` or Node's `--permission`;
- is started by its path while its hook's variable is replaced: `PYTHONPATH=src .venv/bin/pytest`;
- has `PYTHONPATH` replaced after a virtualenv was activated, or below a Python program or `uv run`;
- is `cargo` or `go`, started by its path;
- is started by Nx, Turborepo or Wireit, which may replay tests from their caches;
- is `cargo nextest`, `python -m doctest`, `mocha --parallel`, or `ctest` with `-Q` or redirected.

A doctest or a subtest counts as a test. An expected failure counts as skipped, so that marking a
test as one is noticed. A test with `should_panic` or `WILL_FAIL` counts as passed. A file that does
not load or build is one failure. A runner that the tests themselves start is not read.
"""
