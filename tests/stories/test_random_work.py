"""Whatever an agent does with files and git, each change lands, or is kept and holds the landing.

`SEEDS=100-400 pytest tests/stories/test_random_work.py` tries more sequences.
"""

import os
import random
import shlex

import pytest

from tests.project import chunk

FIRST, LAST = map(int, os.environ.get("SEEDS", "13-16").split("-"))
TRACKED = ["a.txt", "b c.txt", "src/d.py", "src/é.py", "src/lib/old.py"]
PATHS = [*TRACKED, "new.txt", "src", "a.txt/inner", "doc/e.md", "src/lib/f.py", "g.ignored"]
# How often, and what. P and Q are paths, and N is a number that no other step has.
STEPS = [
    (6, 'put "$P" "text $N"'),
    (1, 'rm -rf "$P"'),
    (1, 'mv "$P" "$Q"'),
    (1, '[ -L "$P" ] || chmod +x "$P"'),
    (1, 'put "$P" ""; rm "$P"; ln -s "nowhere $N" "$P"'),
    (2, "git add -A"),
    (2, 'git add -f "$P"'),
    (1, 'git rm -r --cached "$P"'),
    (1, 'git rm -r --cached "$P"; echo "/$P" >> .gitignore'),
    (1, 'git rm -rf "$P"'),
    (1, 'git mv "$P" "$Q"'),
    (2, 'git add -A; git commit -m "Step $N"'),
    (1, 'git commit -a --amend -m "Step $N"'),
    (1, "git merge --no-edit upstream || { git add -A; git commit --no-edit; }"),
    (1, "git merge --no-commit upstream"),
    (1, "git reset"),
    (1, 'git merge-base --is-ancestor "$START" HEAD && git reset --soft HEAD^'),
    (1, 'git merge-base --is-ancestor "$START" HEAD^ && git reset --hard HEAD^'),
    (1, "git stash"),
    (1, "git stash -u"),
    (1, "git stash pop"),
    (1, 'git switch -c "side-$N" && { git add -A; git commit -m Aside; git checkout -; }'),
]
BEGINNING = """
START=$(git rev-parse HEAD)
put() {
    for up in "${1%%/*}" "$(dirname "$1")"; do [ -d "$up" ] || rm -f "$up"; done
    mkdir -p "$(dirname "$1")"; rm -rf "$1"; echo "$2" > "$1"
}
"""
# A copy of the files, and git's own view of them.
END = """
echo last > last.txt
mkdir "$DESK/files"; tar c --exclude=./.git . | tar x -C "$DESK/files"
git ls-files -z --others --ignored --exclude-standard > "$DESK/ignored"
for tip in $(git stash list --format='%H %H^3') $(git branch -l 'side-*' --format='%(refname)'); do
    git merge-base --is-ancestor "$tip" HEAD || git grep -h '^text [0-9]' "$tip"
done > "$DESK/aside"
if git merge-base --is-ancestor upstream HEAD || git rev-parse -q --verify MERGE_HEAD; then
    touch "$DESK/merged"
fi
"""


def script_of(seed):
    dice = random.Random(seed)
    weights, commands = zip(*STEPS, strict=True)
    lines = []
    for number, command in enumerate(dice.choices(commands, weights, k=dice.randint(4, 24))):
        first, second = map(shlex.quote, dice.sample(PATHS, 2))
        lines.append(f"P={first} Q={second} N={number}; {command}")
    return "\n".join(lines)


def files_in(directory):
    found = {}
    for place in directory.rglob("*"):
        path = str(place.relative_to(directory))
        if place.is_symlink():
            found[path] = ("120000", str(place.readlink()))
        elif place.is_file():
            found[path] = ("100755" if os.access(place, os.X_OK) else "100644", place.read_text())
    return found


def files_of(project, commit):
    entries = (one.split("\t") for one in project.git("ls-tree", "-rz", commit).split("\0") if one)
    return {path: (details[:6], project.read(path, commit)) for details, path in entries}


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_each_change_lands_or_is_kept_and_named(project, seed):
    project.commit({name: f"{name}\n" for name in TRACKED})
    project.commit({".gitignore": "lib/\n*.ignored\n"})
    project.git("switch", "-qc", "upstream")
    upstream = project.commit({"a.txt": "upstream\n", "up.txt": "upstream\n"})
    project.git("switch", "-q", "main")
    project.configure(fleet=["a"], check="true")
    project.commit({"latest.txt": "latest\n"})
    start = files_of(project, "main")
    print(script := script_of(seed))
    project.engine("a", f"{BEGINNING}\n{script}\n{END}")
    flags = [project.plan(chunk("all", "**"))] * (seed % 3 == 0) + ["--squash"] * (seed % 2)

    run = project.run(*flags, code=None)

    assert run["result"], run["reason"]
    files, result = files_in(project.desk / "files"), files_of(project, run["result"])
    files["latest.txt"] = start["latest.txt"]  # going back in history reverts nothing
    ignored = set((project.desk / "ignored").read_text().split("\0"))
    untracked = {path for path in ignored if files.get(path) == start.get(path)}
    missing = {path for path in files.keys() - untracked if result.get(path) != files[path]}
    assert result.keys() <= files.keys()
    assert missing <= ignored
    named = " ".join(" ".join([one["detail"], *one["paths"]]) for one in run["doubts"])
    for path in missing:
        assert path in named
        assert files[path][1] in project.kept(path)
    landing = "".join(text for _, text in result.values()).splitlines()
    aside = set((project.desk / "aside").read_text().splitlines()) - set(landing)
    for line in aside:
        assert project.git("grep", "-lw", line, *project.refs("refs/cyberine/results/"))
    if missing or aside:
        assert run["held"], run["reason"]
    if run["held"]:
        assert project.landings() == []
        project.cli("land", "r")
    wanted = {path: files[path] for path in files.keys() - (ignored & start.keys())}
    assert files_of(project, "main").items() >= wanted.items()
    is_merged = project.git("merge-base", "main", "upstream") == upstream
    assert is_merged == (project.desk / "merged").exists()
    assert project.git("status", "--porcelain") == ""
