"""The long form: python -m tests.faults --seed 1 --kills 1000"""

import argparse
import sys
import tempfile
from pathlib import Path

from cyberined.system.files import remove_tree
from tests.faults.trial import run_trial


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--sandbox", choices=["off", "required"], default="required")
    parser.add_argument("--ref-format", choices=["files", "reftable"], default="files")
    parser.add_argument("--upstream", action="store_true")
    root = Path(tempfile.mkdtemp(prefix="cyberine-faults-")).resolve()
    figures, violations = run_trial(root, **vars(parser.parse_args()))
    for name, figure in {**figures, "violations": len(violations)}.items():
        print(f"{name}: {figure}")
    if violations:
        print(*violations, f"The repository and the logs are kept in {root}", sep="\n")
        return 1
    remove_tree(root)
    return 0


if __name__ == "__main__":
    sys.exit(main())
