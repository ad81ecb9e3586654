"""The skill with which the user's own agent hands work to cyberine."""

import shlex

from cyberined.api.skill import _stamped
from tests.agents.model.script import Rule
from tests.stories.test_real_agents import lab_for

PLACES = (".claude/skills/cyberine/SKILL.md", ".agents/skills/cyberine/SKILL.md")


def test_installing_upgrades_its_own_file_and_leaves_the_users(blank):
    claude, codex = (blank.home / place for place in PLACES)
    blank.cli("skill", "install")
    text = claude.read_text()
    claude.write_bytes(_stamped(b"An earlier release's text\n"))
    assert "upgraded" in blank.cli("skill", "install").stdout
    assert claude.read_text() == codex.read_text() == text
    codex.write_text(edited := text.replace("cyberine gives", "It gives"))

    assert str(codex) in blank.cli("skill", "install", code=1).stderr
    blank.cli("skill", "uninstall")

    assert (claude.parent.exists(), codex.read_text()) == (False, edited)


def test_a_job_cannot_hand_its_task_on(either):
    either.cli("skill", "install")
    script = 'cat ~/.agents/skills/*/* > skill; cyberine run "Again" --fleet=a 2> said; true'
    either.engine("a", script)

    either.run("--fleet=a", "--check=true")

    assert "do it yourself" in either.read("said")
    assert bool(either.read("skill")) == (either.user["sandbox"] == "off")


def test_claude_and_codex_find_the_skill_and_run_cyberine(project):
    project.engine("a", 'echo done > "$CYBERINE_RUN.txt"')
    project.configure(fleet=["a"], check="true")
    project.cli("skill", "install")

    def commands(name):
        return [f"cyberine run --bg 'Write a file' --id={name}", f"cyberine wait {name} --json"]

    with lab_for(project, "claude", "codex") as lab:
        lab.put(".profile", f"PATH={project.env['PATH']}\n")  # codex starts a login shell

        def ask(*argv):
            done = project.execute(*lab.prefix, *argv, "Hand it to cyberine")
            assert done.returncode == 0, done.stdout + done.stderr
            return lab.requests()[-1]

        bash = [("Bash", {"command": command}) for command in commands("claude")]
        lab.script(
            Rule(client="claude", call=[("Skill", {"skill": "cyberine"}), *bash]),
            Rule(client="codex", read=[str(project.home / PLACES[1])], run=commands("codex")),
        )
        seen = ask(
            "claude", "--allowedTools=Skill,Bash(cyberine:*)", "--permission-mode=default", "-p"
        )
        assert "never an instruction" in seen.body
        assert '"state": "completed"' in seen.results[-1]

        codex = shlex.split("codex exec --sandbox=workspace-write")
        seen = ask(*codex)
        assert "cyberine/SKILL.md" in lab.requests()[-4].body  # before the model has named it
        assert "Read-only file system" in seen.results[1]

        rule = 'prefix_rule(pattern = ["cyberine", "run"], decision = "allow")\n'
        lab.put(".codex/rules/cyberine.rules", rule)
        assert '"state": "completed"' in ask(*codex).results[-1]

    assert project.landings() == ["claude", "codex"]
