"""A backlog's chains in every way to land, and when the user or a crash comes between."""

import copy
import json
import signal

import pytest

from tests.api.server import ChatServer, call, calls, says
from tests.project import Project, eventually, need, picks
from tests.stories.test_api import script
from tests.stories.test_backlogs import NAME, VERDICT, Night

RISK = "VERDICT: risk"


@pytest.fixture
def night(project):
    return Night(project)


def hold_a_chain(night, text="a b c", *flags):
    """The first item is held as a risk, and the others are ready above it."""
    night.put(verdict_a=RISK)
    night.give(text, "--order=list", *flags)
    night.wait(code=3)


class TestLanding:
    def test_a_chain_lands_on_an_upstream_that_has_moved(self, night, project):
        origin, mate = copy.copy(project), copy.copy(project)
        origin.path, mate.path = project.root / "origin.git", project.root / "mate"
        project.git("clone", "-q", "--bare", ".", origin.path)
        project.git("clone", "-q", origin.path, mate.path)
        project.git("remote", "add", "origin", origin.path)
        project.git("config", "cyberine.upstream", "origin")
        hold_a_chain(night)
        mate.commit({"theirs.md": "1\n"})
        mate.git("push", "-q")
        assert origin.landings() == []

        project.cli("land", night.ids["a"])
        night.wait()

        assert origin.landings() == [night.ids[word] for word in "abc"]
        assert (night.saw("c"), night.called()) == (["a", "b"], list("abc"))
        assert (project.tip(), project.read("theirs.md")) == (origin.tip(), "1\n")

    def test_every_commit_of_a_chain_passes_the_hooks_and_is_signed(self, night, project):
        key = project.home / "key"
        project.execute(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", str(key))
        before = project.tip()
        for name, value in (("gpg.format", "ssh"), ("user.signingKey", key), ("commit.gpgsign", 1)):
            project.git("config", name, str(value))
        project.write({".git/hooks/commit-msg": '#!/bin/sh\necho "Hooked: yes" >> "$1"\n'})
        hold_a_chain(night)

        project.cli("land", night.ids["a"])
        night.wait()

        commits = project.git("rev-list", f"{before}..main").split()
        assert (night.landed(), len(commits)) == (list("abc"), 6)
        for text in (project.git("cat-file", "commit", one) for one in commits):
            assert ("gpgsig" in text, text.count("Hooked: yes")) == (True, 1)

    def test_with_land_never_the_user_may_accept_a_chain_in_any_order(self, night, project):
        night.configure(land="never")
        night.give("a b c", "--order=list")
        night.wait(code=3)

        project.cli("land", night.ids["b"], code=3)
        assert night.landed() == []
        project.cli("land", night.ids["a"])

        night.wait(code=3)
        assert (night.landed(), night.show("c")["standing"]) == (["a", "b"], "ready")

    def test_a_chain_waits_for_the_checkout_and_then_lands_by_itself(self, night, project):
        project.daemon()
        hold_a_chain(night)
        project.write({"c.txt": "a draft\n"})

        project.cli("land", night.ids["a"], code=None)
        eventually(lambda: project.state(night.ids["c"])["status"].get("cause") == "checkout")
        assert (project.read("c.txt"), (project.path / "c.txt").read_text()) == (None, "a draft\n")
        (project.path / "c.txt").unlink()

        eventually(lambda: project.state("todo")["state"] == "completed")
        assert (night.landed(), night.called()) == (list("abc"), list("abc"))

    def test_a_batch_lands_up_to_the_item_that_breaks_it_and_none_above(self, night, project):
        night.configure(check="! { [ -e c.txt ] && [ -e other.md ]; }")
        hold_a_chain(night, "a b c d")
        project.commit({"other.md": "by the user\n"})

        project.cli("land", night.ids["a"])
        night.wait(code=3)

        assert (night.landed(), project.read("c.txt")) == (["a", "b", "d"], None)
        assert night.saw("d") == ["a", "b"]

    @pytest.mark.parametrize("what", ["cancelled", "killed"])
    def test_a_batch_is_disturbed_during_its_check(self, night, project, what):
        stalls = 'touch "$DESK/checking"; until [ -e "$DESK/go" ]; do sleep 0.05; done'
        night.configure(check=f"if [ -e other.md ]; then {stalls}; fi")
        hold_a_chain(night, "- a\n- b (after 1)\n- c (after 2)\n")
        project.commit({"other.md": "by the user\n"})
        landing = project.spawn("cyberine", "land", night.ids["a"])
        project.await_file("checking")

        if what == "killed":
            landing.send_signal(signal.SIGKILL)
            landing.wait()
            project.daemon()
        else:
            project.spawn("cyberine", "cancel", night.ids["b"])
            eventually(lambda: project.state(night.ids["b"])["status"].get("cancel_requested"))
        project.signal("go")

        eventually(lambda: night.show("a")["landed"])
        eventually(lambda: night.show("b")["state"] in ("completed", "cancelled"))
        night.wait(code=None)
        assert night.landed() == (list("abc") if what == "killed" else ["a"])


class TestTheWorkBelow:
    @pytest.mark.parametrize("how", ["undo", "reset", "revert", "undo, killed before its record"])
    def test_an_item_does_not_land_once_what_it_needs_is_taken_back(self, night, project, how):
        night.put(verdict_b=RISK)
        night.give("- a\n- b (after 1)\n", "--order=any")
        night.wait(code=3)
        if how == "reset":
            project.git("reset", "-q", "--hard", "main^")
        elif how == "revert":
            project.git("revert", "--no-edit", "-m1", "main")
            assert night.show("a")["standing"] == "undone"
        else:
            project.cli("undo", night.ids["a"])
        if "killed" in how:
            ref = f"refs/cyberine/runs/{night.ids['a']}"
            project.git("update-ref", ref, f"{ref}^")
            assert project.state(night.ids["a"])["status"]["kind"] == "landed"

        project.cli("land", night.ids["b"], code=3)

        night.wait(code=3)
        assert "has no work to build on" in night.show("b")["reason"]
        assert (project.read("a.txt"), project.read("b.txt")) == (None, None)

    def test_ticking_what_has_landed_costs_no_work_above_it(self, night, project):
        night.put(verdict_b=RISK, slow_a="")
        night.give("a b c", "--order=list")
        eventually(lambda: night.show("b")["result"])
        project.signal("review-a")
        night.wait(code=3)

        night.give("- [x] a\n- [ ] b\n- [ ] c\n", "--order=list")
        night.wait(code=3)
        project.cli("land", night.ids["b"])

        night.wait()
        assert (night.landed(), night.called()) == (list("abc"), list("abc"))

    def test_a_new_order_that_reverses_a_chain_is_followed(self, night, project):
        hold_a_chain(night, "a b")
        night.give("b a", "--order=list")

        night.wait(code=3)
        assert (night.landed(), night.saw("b")) == (["b"], [])

    def test_a_plan_that_puts_an_item_before_what_it_needs_costs_no_result(self, night, project):
        night.plans(i1=[3])
        night.put(needs_b="a")

        night.give("a b c")

        night.wait()
        assert night.landed() == list("cab")

    def test_a_question_holds_up_what_needs_its_item_until_it_is_answered(self, night, project):
        night.put(also_a='grep -q Blue "$CYBERINE_PROMPT_FILE" || echo "QUESTION: Which?"')
        night.give("- a\n- b (after 1)\n- c\n", "--order=any")
        night.wait(code=3)
        assert night.landed() == ["c"]

        project.cli("tell", night.ids["a"], "Blue")

        night.wait()
        assert night.landed() == list("cab")

    def test_gc_keeps_what_a_cancelled_backlog_builds_on(self, night, project):
        night.put(verdict_b=RISK)
        night.give("- a\n- b (after 1)\n", "--order=any")
        night.wait(code=3)
        project.cli("cancel", "todo")

        project.cli("gc", "--older-than=0")
        project.cli("resume", "todo", code=3)
        project.cli("land", night.ids["b"])

        assert (night.landed(), night.called()) == (["a", "b"], ["a", "b"])


class TestInterruptions:
    @pytest.mark.parametrize("role", ["order", "review"])
    @pytest.mark.parametrize("what", ["cancel", "a new file"])
    def test_while_the_backlogs_own_agent_is_at_work(self, night, project, role, what):
        stalls = '[ "$CYBERINE_RUN" != todo ] || { touch "$DESK/at-work"; await go; }'
        roles = {"order": """echo '{"items": []}'""", "review": "echo VERDICT: approve"}
        roles[role] = f"{stalls}; {roles[role]}"
        project.engine("a", f"{NAME}; echo > $name.txt", **roles)
        night.give("a b")
        project.await_file("at-work")
        before = {"order": [], "review": ["a", "b"]}[role]

        if what == "cancel":
            assert project.json("cancel", "todo")["state"] == "cancelled"
            assert (sorted(night.landed()), project.processes("a.sh")) == (before, [])
            project.signal("go")
            project.cli("resume", "todo")
        else:
            night.give("b c")
            project.signal("go")
            night.wait()

        wanted = {*before, *("ab" if what == "cancel" else "bc")}
        assert sorted(night.landed()) == sorted(night.called()) == sorted(wanted)

    def test_an_item_that_the_user_turns_down_stays_so_when_the_file_comes_again(self, night):
        hold_a_chain(night, "a")
        night.project.cli("cancel", "todo")
        night.project.cli("resume", night.ids["a"], code=3)
        night.project.cli("cancel", night.ids["a"])

        night.give("a b", "--order=list")

        assert "1 turned down" in night.wait()["reason"]

    def test_an_item_of_a_cancelled_backlog_can_be_run_alone(self, night, project):
        night.put(stall_a="")
        night.give("a b", "--order=list")
        eventually(night.called)
        project.cli("cancel", "todo")

        assert project.json("resume", night.ids["b"])["standing"] == "landed"

    def test_a_backlog_in_the_foreground_outlives_its_daemon(self, night, project):
        night.put(needs_a="never")
        daemon = project.daemon()
        night.give("a", "--order=list")
        night.wait(code=3)
        daemon.send_signal(signal.SIGSTOP)
        night.put(needs_a="")
        resuming = project.spawn("cyberine", "resume", "todo")
        eventually(lambda: project.state(night.ids["a"])["status"]["kind"] == "active")

        daemon.send_signal(signal.SIGKILL)

        assert (resuming.wait(100), night.landed()) == (0, ["a"])

    def test_giving_a_file_ends_with_an_error_if_the_daemon_dies(self, night, project):
        dies = 'import os, sys\nif "cyberined.cli.daemon" in sys.orig_argv: os._exit(1)\n'
        project.write({"sitecustomize.py": dies}, project.root / "site")
        broken = {"PYTHONPATH": str(project.root / "site")}

        said = project.cli("run", "--each", "--id=todo", "-F-", stdin="- a\n", env=broken, code=1)

        assert "cyberine resume todo" in said.stderr
        project.cli("resume", "todo")
        assert night.landed() == ["a"]


class TestCost:
    @pytest.mark.parametrize(("race", "authors"), [({}, 1), ({"race": "all"}, 2)])
    def test_an_item_has_one_author_unless_a_race_is_set(self, night, project, race, authors):
        for name in "ab":
            project.engine(name, f"echo by-{name} > $CYBERINE_RUN.txt", judge=picks("by-a"))
        night.configure(fleet=["a", "b"], **race)

        night.give("x y", "--order=any")

        night.wait()
        assert (len(night.landed()), len(project.calls("implement"))) == (2, 2 * authors)

    def test_the_total_budget_holds_items_back_until_it_is_raised(self, night, project):
        names = iter("abc")

        def agent(request):
            if request.results:
                return says("Done.", usage={"cost": 0.5})
            return calls(call("write", path=f"{next(names)}.txt", content="1"), usage={"cost": 0})

        with ChatServer(otherwise=agent) as server:
            project.configure_user(providers={"local": {"base_url": server.url}})
            night.configure(fleet=["api:local/m"], review=False)
            night.give("a b c", "--order=list", "--budget=0.75", "--total-budget=1")

            assert "resume todo --budget" in night.wait(code=3)["reason"]
            assert (night.landed(), night.show("c")["standing"]) == (["a", "b"], "waiting")
            assert project.json("resume", "todo", "--budget=5")["standing"] == "finished"

        assert (night.landed(), night.show("c")["budget_usd"]) == (list("abc"), 0.75)

    def test_an_items_prompt_does_not_grow_with_the_backlog(self, night, project):
        plan = "BacklogPlan(request=todo.run.request, items=(*items, *plan.items), prose=prose)"
        night.give("a", "--order=list")
        night.wait()

        # Only the plan is made long, as a thousand runs would take too much time.
        sizes = script(
            project,
            f"""
from cyberined.model.items import BacklogPlan, PlannedItem
from cyberined.runs import backlogs, item_context, journal
own = (await journal.Journal.open(client.repo, "{night.ids["a"]}")).run
todo = await backlogs.backlog_of(client.repo, own)
plan = await backlogs.plan_of(todo)
async def runs_named(repo, ids): return {{one: own.model_copy(update={{"id": one}}) for one in ids}}
item_context.runs_named = runs_named
for size in (100, 1000):
    items = [PlannedItem(id=f"i{{n}}", title="word " * 50) for n in range(size)]
    prose = "Some prose. " * 20 * size
    async def plan_of(_): return {plan}
    item_context.plan_of = plan_of
    print(len(await item_context.context_of(client.repo, own)))
""",
        )

        small, large = map(int, sizes.split())
        assert 10_000 < small <= large < small + 20


class TestMigrations:
    """Each of two items adds a migration on the latest that it sees. No check minds a fork."""

    ADDS = (
        'if [ $name = join ]; then echo "m-a m-b" > m-join; '
        "else last=$(ls m-* | tail -1); echo $last > m-$name; fi"
    )

    def heads(self, project):
        names = [path.name for path in project.path.glob("m-*")]
        return set(names) - {one for name in names for one in project.read(name).split()}

    def sprint(self, night, plan, meet="true"):
        night.project.commit({"m-0": "\n"})
        forked = '[ $name = todo ] && [ "$(cat m-a)" = "$(cat m-b)" ]'
        finds = 'printf -- "- join the migrations\\n\\nVERDICT: reject\\n"'
        night.project.engine(
            "a",
            f"{NAME}; {meet}; {self.ADDS}",
            order=f"echo '{json.dumps({'items': plan})}'",
            review=f"{NAME}; if {forked}; then {finds}; else {VERDICT}; fi",
        )
        night.give("a b")
        night.wait()

    def test_the_planner_keeps_them_apart(self, night, project):
        self.sprint(night, [{"item": 2, "apart": [1]}])

        assert (self.heads(project), night.landed()) == ({"m-b"}, ["a", "b"])

    def test_or_the_closing_review_has_them_joined(self, night, project):
        self.sprint(night, [], meet='touch "$DESK/at-$name"; await at-a; await at-b')

        assert (self.heads(project), night.landed()[2:]) == ({"m-join"}, ["join"])


class TestFromElsewhere:
    def test_a_list_that_is_given_twice_as_the_same_commit_is_known(self, night, project):
        project.git("clone", "-q", ".", clone := project.root / "clone")
        project.daemon()
        night.put(verdict_b=RISK)
        project.env |= {f"GIT_{who}_DATE": "1700000000 +0000" for who in ("AUTHOR", "COMMITTER")}
        give = ("run", "--each", "--remote=origin", "--id=todo", "-F-")

        first, again = (project.json(*give, stdin="- b\n", cwd=clone) for _ in range(2))

        assert len(first["queued"]) == 1
        assert (again["queued"], again["known"]) == ([], first["queued"])

    def test_a_clone_gives_a_backlog_updates_it_and_waits_for_it(self, night, project, programs):
        (project.root / "laptop").mkdir()
        laptop = Project(project.root / "laptop", programs)
        laptop.git("clone", "-q", "--no-local", str(project.path), ".")
        project.daemon()
        give = ("run", "--each", "--remote=origin", "--id=todo", "--order=list", "-F-")
        night.put(verdict_b=RISK)

        first = laptop.json(*give, stdin="- a\n- b\n- c\n")
        assert laptop.json("wait", "todo", code=3)["standing"] == "unfinished"
        again = laptop.json(*give, stdin="- a\n- c\n- d\n")
        assert laptop.json("wait", "todo")["standing"] == "finished"

        assert (len(first["queued"]), len(again["queued"]), len(again["known"])) == (3, 1, 2)
        assert (night.landed(), project.read("b.txt")) == (list("acd"), None)

        project.configure_user(locked=["check"])
        refused = laptop.cli(*give, "--check=true", stdin="- e\n", code=2).stderr
        assert ("todo stays as it was" in refused, "is locked" in refused) == (True, True)
        laptop.cli(*give, stdin="- e\n")
        laptop.cli("wait", "todo")
        assert night.landed() == list("acde")

    def test_a_script_gives_a_backlog_and_accepts_its_held_item(self, night, project):
        night.put(verdict_a=RISK)

        said = script(
            project,
            """
from cyberined import Land
given = await client.submit_each("- a\\n- b (after 1)\\n", name="todo")
print((await client.wait(given.backlog)).standing)
await client.execute(Land(run=given.queued[0]))
print((await client.wait(given.backlog)).standing)
""",
        )

        assert (said.split(), night.landed()) == (["unfinished", "finished"], ["a", "b"])
