"""Telling a test runner's options from the paths that it is given."""

from collections.abc import Sequence
from typing import NamedTuple


class _Options(NamedTuple):
    """Only an option that a plain word follows has to be known, and each text lists some."""

    switches: str
    with_a_value: str
    dropped: str = ""
    """Those that select files, or require a coverage that a part of the suite cannot reach."""
    refused: str = ""
    """Those with which a path would not mean a file from the top of the repository."""


_NODE = _Options(
    "--test --test-only --test-force-exit --no-warnings --enable-source-maps --expose-gc "
    "--experimental-strip-types --experimental-transform-types --experimental-vm-modules "
    "--experimental-test-coverage --experimental-test-module-mocks",
    "--import --require -r --loader --test-reporter --test-reporter-destination --env-file "
    "--test-concurrency --test-timeout --test-name-pattern --test-skip-pattern --conditions",
)
_OPTIONS = {
    "pytest": _Options(
        "-q -qq -v -vv -vvv -s -x -l -xq -qx -xvs -sv -vs -ra -rA -rf --quiet --verbose "
        "--exitfirst --doctest-modules --strict-markers --strict-config --disable-warnings "
        "--no-header --no-cov --cov-branch --showlocals -Werror",
        "-k -m -p -n -o -c -W -r --tb --maxfail --timeout --cov --cov-report --cov-config "
        "--cov-fail-under --ignore --ignore-glob --deselect --durations --rootdir --basetemp "
        "--junitxml --junit-xml --import-mode --dist --numprocesses --color --doctest-glob",
        refused="--pyargs",
    ),
    "unittest": _Options(
        "-q -v -b -f -c --quiet --verbose --buffer --failfast --catch --locals",
        "-k -s -t --start-directory --top-level-directory --durations",
    ),
    "jest": _Options(
        "--ci -i --runInBand --silent --verbose --forceExit --passWithNoTests --no-cache "
        "--detectOpenHandles --coverage --colors",
        "-c --config -w --maxWorkers -t --testNamePattern --testTimeout --env",
        dropped="--coverage --testPathPattern --testPathPatterns",
        refused="--watch --watchAll -o --onlyChanged --changedSince --findRelatedTests --shard",
    ),
    "vitest": _Options(
        "--run --globals --silent --passWithNoTests --coverage",
        "-c --config --reporter --project --environment --pool -t --testNamePattern --mode",
        dropped="--coverage",
        refused="--root -r --dir --changed --shard watch related bench",
    ),
    "node": _NODE,
    "tsx": _NODE,
    "go": _Options(
        "-v -race -short -cover -failfast -json -trimpath",
        "-count -timeout -tags -run -skip -p -parallel -cpu -shuffle -mod -vet -coverprofile "
        "-covermode -coverpkg -ldflags -gcflags",
        refused="-C -args",
    ),
    "cargo": _Options(
        "-q --quiet -v --verbose --offline --locked --frozen --release --all-features "
        "--no-default-features --no-fail-fast --workspace --all --all-targets --tests --lib --bins",
        "--features -F --profile --target -j --jobs --color --exclude",
        dropped="--all-targets --tests --lib --bins",
        refused="-p --package --manifest-path --doc --test",
    ),
}


def own_options(runner: str, arguments: Sequence[str]) -> list[str] | None:
    """Return the arguments without the paths among them, or None if that is in doubt."""
    if runner not in _OPTIONS or "--" in arguments:
        return None
    switches, with_a_value, dropped, refused = (text.split() for text in _OPTIONS[runner])
    kept, previous = [], ""
    for word in arguments:
        is_option, name = word.startswith("-"), word.partition("=")[0]
        is_value = not is_option and previous in with_a_value
        if name in refused and not is_value:
            return None
        if is_value or (is_option and name not in dropped):
            kept.append(word)
        elif not is_option:
            is_path = not previous.startswith("-") or previous in switches or "=" in previous
            if not is_path or word.startswith(("$", '"$')) or runner == "cargo":
                return None
        previous = "" if is_value else word
    return kept
