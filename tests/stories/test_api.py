"""Users' scripts, and what a run's record promises to its readers."""

import json
import re

from tests.project import ROOT, eventually

PRELUDE = "import asyncio\nfrom cyberined import Client, Request, Undo, UsageError\n"


def script(project, body):
    indented = "".join(f"    {line}\n" for line in body.strip().split("\n"))
    text = f"{PRELUDE}async def main():\n    client = await Client.open()\n{indented}"
    done = project.execute("python", "-c", f"{text}asyncio.run(main())")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_in_the_docs_lands_a_run(project):
    project.engine("a", "echo fixed > page.txt")
    project.configure(fleet=["a"], check="true")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1]

    done = project.execute("python", "-c", example)

    assert "+fixed" in done.stdout, done.stderr
    assert done.stdout.endswith(f"completed {project.tip()}\n")
    assert project.git("log", "-1", "--format=%s", "main^2") == "Fix pagination"


def test_a_script_queues_runs_in_order_and_gets_errors_with_hints(project):
    project.engine("a", 'ls > "$CYBERINE_RUN.txt"')

    printed = script(
        project,
        """
options = {"fleet": ["a"], "check": "true\\ntrue"}
await client.submit(Request.of("First", **options), "one")
await client.submit(Request.of("Second", after=["one"], **options), "two")
print((await client.wait("tw")).merge, [run.id for run in await client.list_runs()])
try:
    await client.execute(Undo(run="three"))
except UsageError as error:
    print(error.hint)
""",
    )

    assert printed.startswith("merged ['two', 'one']\nSee `cyberine status`.")
    assert "one.txt" in project.read("two.txt")


def test_reading_changes_no_ref_and_no_object(project):
    project.engine("a", "echo 1 > x.txt")
    project.run("--fleet=a,a", "--check=true", "--manual", code=3)
    before = project.git("for-each-ref"), project.git("count-objects")

    for command in ("status", "show", "diff", "diff r a", "logs", "agents", "stats"):
        project.cli(*command.split())

    assert (project.git("for-each-ref"), project.git("count-objects")) == before


def test_fields_of_a_later_release_are_read_and_kept(project):
    project.engine("a", "echo 1 > x.txt")
    project.run("--fleet=a", "--check=true", "--no-land")
    later, ref = project.state(), "refs/cyberine/runs/r"
    later["novelty"] = later["candidates"][0]["novelty"] = later["admitted"]["settings"][
        "novelty"
    ] = 7
    blob = project.git("hash-object", "-w", "--stdin", stdin=json.dumps(later))
    entries = re.sub(r"\w+(?=\trun.json)", blob, project.git("ls-tree", ref))
    tree = project.git("mktree", stdin=f"{entries}\n")
    project.git("update-ref", ref, project.git("commit-tree", "-p", ref, "-m", "later", tree))

    assert project.json("land", "r")["merge"] == "merged"

    run = project.state()
    assert run["novelty"] == run["candidates"][0]["novelty"] == 7
    assert run["admitted"]["settings"]["novelty"] == 7


def test_a_run_says_that_it_is_in_setup(project):
    project.engine("a", "echo 1 > x.txt; await done")
    setup = 'until [ -e "$DESK/go" ]; do sleep 0.05; done'
    project.configure(fleet=["a"], check="true", setup=setup)
    driver = project.start()

    eventually(lambda: project.state().get("phase") == "in setup")
    assert "running, in setup" in project.cli("status").stdout
    assert "running, in setup" in project.cli("agents").stdout
    project.signal("go")
    eventually(lambda: project.state()["phase"] == "working")
    project.signal("done")

    assert (driver.wait(), project.json("show")["phase"]) == (0, None)
    assert "waiting for setup to finish" in project.git("log", "refs/cyberine/runs/r")
