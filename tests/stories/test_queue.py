"""Many tasks and several users: the backlog, the queue, who asked, and the owner's rules."""

import json

import psutil

from tests.project import chunk, eventually

BO = {"GIT_AUTHOR_NAME": "Bo", "GIT_AUTHOR_EMAIL": "bo@example.com"}
APPEND = 'await go; echo "$CYBERINE_RUN" >> order.txt'


def test_a_backlog_is_worked_in_order_with_priority_and_in_turns_between_users(project):
    project.engine("a", APPEND)
    project.configure(fleet=["a"], check="true", review=False, limits={"agents": 1})
    backlog = project.root / "todo.md"
    backlog.write_bytes(
        "\ufeff# Soon\r\n1. One\r\n2. ✅ Old\r\n3. Two\r\n4. Three\r\n5. Four\r\n".encode()
    )
    project.daemon()

    one, two, three, four = project.cli(
        "run", "--each", "--order=any", "-F", backlog
    ).stdout.split()
    eventually(project.calls)
    project.push("bo-1", env=BO)
    project.push("bo-2", "Another", env=BO)
    project.cli("run", "Urgent", "--bg", "--id=urgent", "--priority=5")
    project.cli("run", "Last", "--bg", "--id=last", f"--after={one}", f"--after={four}")
    eventually(lambda: project.state("bo-1")["state"] and project.state("bo-2")["state"])
    order = [one, "urgent", "bo-1", two, "bo-2", three, four, "last"]

    positions = {run["id"]: run["position"] for run in project.json("status")}
    assert [positions[name] for name in order] == [None, 1, 2, 3, 4, 5, 6, None]
    assert "queued, position 2" in project.cli("status").stdout

    project.signal("go")
    assert [run["state"] for run in project.json("wait", *order)] == ["completed"] * len(order)
    # Each began from the tip that the one before it left, or these lines would have conflicted.
    assert project.landings() == order
    assert project.read("order.txt").split() == order


def test_a_daemon_keeps_no_descriptor_of_a_run_and_works_with_high_ones(either):
    either.engine("a", "echo 1 > $CYBERINE_RUN.txt")
    either.configure(fleet=["a"], check="true")
    crowd = 'ulimit -n 2048; for fd in {3..1100}; do eval "exec $fd</dev/null"; done'
    daemon = psutil.Process(either.spawn("bash", "-c", f"{crowd}; exec cyberined .").pid)

    def descriptors():
        """Count all but the three for each spare network, of which there are up to eight."""
        networks = set(daemon.children()) & set(either.processes("holder.py"))
        return daemon.num_fds() - 3 * min(len(networks), 8)

    def descriptors_after(run):
        either.push(run)
        assert either.rested(run)["state"] == "completed"
        return descriptors()

    at_first = descriptors_after("one")
    for run in ("two", "three", "four", "five"):
        descriptors_after(run)

    eventually(lambda: descriptors() <= at_first, "the descriptors' return")


def test_giving_a_backlog_again_repeats_nothing(project):
    project.engine("a", APPEND)
    project.configure(fleet=["a"], check="true", limits={"agents": 1})
    first = project.cli("run", "--each", "-F", "-", stdin="- One\n- Two\n").stdout.split()
    project.cli("cancel", first[0], "nonsense", code=2)
    assert [run["state"] for run in project.json("cancel", *first)] == ["cancelled"] * 2
    project.cli("gc", first[0])

    again = project.json("run", "--each", "-F", "-", stdin="1. Two\n2. New\n3. One\n")

    assert (len(again["queued"]), sorted(again["known"])) == (1, sorted(first))

    def give(text):
        return project.json("run", "--each", "-F", "-", stdin=text)

    unclear = give("# Z\n- One\n# A\n- One\n")
    assert (unclear["queued"], "Tick the one" in "\n".join(unclear["notices"])) == ([], True)
    [for_z] = give("# Z\n- One\n# A\n- ✅ One\n")["queued"]
    assert "about: Z" in project.git("log", "-1", f"refs/cyberine/claims/{for_z}")
    assert give("# Z\n- One\n")["queued"] == []


def test_a_backlog_from_a_clone_starts_in_the_files_order_or_is_refused_at_the_push(project):
    project.engine("a", APPEND)
    project.signal("go")
    project.configure(fleet=["a"], check="true", limits={"agents": 1})
    project.configure_user(locked=["repairs"])
    project.cli("init")
    project.git("clone", "-q", ".", clone := project.root / "clone")
    project.daemon()
    give = ("run", "--each", "-F", "-", "--remote=origin")
    how = {"cwd": clone, "stdin": "- zz\n- mm\n- aa\n"}
    assert "is locked" in project.cli(*give, "--repairs=9", code=1, **how).stderr

    ids = project.cli(*give, **how).stdout.split()

    project.cli("wait", *ids, cwd=clone)
    assert project.landings() == ids


def test_the_requester_and_each_commands_giver_are_on_record(project):
    project.engine("a", "echo $CYBERINE_RUN > $CYBERINE_RUN.txt")
    project.configure(fleet=["a"], check="false", review=False)
    project.configure_user(notify="cat > $DESK/notified")
    for name in ("r", "s"):
        project.run("--check=true", "--no-land", id=name, env=BO)

    landed, _ = project.json("land", "r", "s")

    bo, trailer = "Bo <bo@example.com>", "--format=%(trailers:key=Cyberine-Requester,valueonly)"
    assert project.git("log", "-1", trailer, landed["landed"]).strip() == bo
    assert landed["requester"] == project.verdict()["requester"] == bo
    assert json.loads((project.desk / "notified").read_text())["requester"] == bo
    assert project.verdict()["replaced_check"] == "false"
    assert "the request replaced the project's check" in landed["reason"]

    project.daemon()
    undo = project.git("commit-tree", "-m", "undo s", "HEAD^{tree}", env=BO)
    project.git("push", "-q", ".", f"{undo}:refs/cyberine/commands/one")
    eventually(lambda: project.state("s")["undone"])
    timeline = project.git("log", "--format=%s", "refs/cyberine/runs/s")
    assert "Tester <tester@example.com> asks to land" in timeline
    assert f"as {bo} asked" in timeline


def test_no_request_command_or_repository_changes_what_the_owner_has_locked(project):
    project.engine("a", "echo 1 > x.txt")
    project.configure(fleet=["a"], check="true", limits={"budget_usd": 100})
    project.configure_user(locked=["check", "limits", "fleet"], limits={"budget_usd": 2})

    for flag in ("--check=exit 0", "--budget=3", "--timeout=9h"):
        assert "is locked" in project.cli("run", "Task", flag, code=2).stderr
    project.push("p", "Task\n\nCyberine-Swarm-Fleet: a,a")
    assert "`swarm.fleet` is locked" in project.json("resume", "p", code=1)["reason"]
    assert project.run("--check=true", "--no-land")["budget_usd"] == 2
    for command in (("land", "r", "--force"), ("resume", "r", "--budget=9")):
        assert "is locked" in project.cli(*command, code=2).stderr

    project.configure_user(locked=["chek"])
    assert "Did you mean 'check'" in project.cli("run", "Task", code=2).stderr


def test_the_answer_goes_to_a_chunks_second_agent_if_that_one_asked(project):
    project.engine("a", "exit 1")
    project.engine("b", '[ $CYBERINE_TURN = 1 ] && echo "QUESTION: Which?" || echo 1 > one.txt')
    project.configure(check="true", review=False, swarm={"fleet": ["a", "b"], "escalate": False})
    assert project.run(project.plan(chunk("one")), code=3)["question"] == "Which?"

    run = project.json("tell", "r", "That one")

    assert run["state"] == "completed"
    assert project.calls() == ["a implement one", "b implement one", "b implement one"]
