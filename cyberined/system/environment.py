"""The environment that cyberine's children inherit."""

import os

# A hook sets these, and they beat the working directory: a child would act on the wrong
# repository or index. It is `git rev-parse --local-env-vars`, less the ways to pass config.
_REPOSITORY_LOCATORS = frozenset(
    {
        "GIT_ALTERNATE_OBJECT_DIRECTORIES",
        "GIT_COMMON_DIR",
        "GIT_CONFIG",
        "GIT_DIR",
        "GIT_GRAFT_FILE",
        "GIT_IMPLICIT_WORK_TREE",
        "GIT_INDEX_FILE",
        "GIT_INTERNAL_SUPER_PREFIX",
        "GIT_NAMESPACE",
        "GIT_OBJECT_DIRECTORY",
        "GIT_PREFIX",
        "GIT_QUARANTINE_PATH",
        "GIT_SHALLOW_FILE",
        "GIT_WORK_TREE",
    }
)
_PATHSPEC_DIALECTS = frozenset(
    f"GIT_{dialect}_PATHSPECS" for dialect in ("GLOB", "ICASE", "LITERAL", "NOGLOB")
)


def inherited() -> dict[str, str]:
    dropped = _REPOSITORY_LOCATORS | _PATHSPEC_DIALECTS
    return {name: value for name, value in os.environ.items() if name not in dropped}
