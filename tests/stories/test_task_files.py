import pytest

from cyberined.model.request import Request

TITLE = "Fix the login page"
FORMS = {
    "blank lines": f"\n \n\t\n{TITLE}\nMore.",
    "heading": f"## {TITLE} ##\n\nMore.",
    "underlined heading": f"{TITLE}\n=====\n\nMore.",
    "banner": f"==========\n{TITLE}\n==========\n",
    "section name": f"## Summary\n\n{TITLE}\n",
    "bold": f"**{TITLE}**\n\nMore.",
    "check box": f"- [ ] {TITLE}\n- [ ] More",
    "indented": f"    {TITLE}\n    More.",
    "badge": f"[![ci](a.svg)](b)\n\n# {TITLE}",
    "yaml title": f'---\nid: 7\ntitle: "{TITLE}" # short\n---\n\nMore.',
    "yaml folded": "---\ntitle: >-\n  Fix the\n  login page\n---\nMore.",
    "yaml untitled": f"---\nname: bug\nlabels:\n  - a\n---\n\n# {TITLE}\n",
    "yaml alone": f"---\nid: 7\ndescription: {TITLE}\n---\n",
    "toml": f"+++\ntitle = '{TITLE}'\n+++\nMore.",
    "rule": f"---\n{TITLE}\n",
    "html comment": f"<!--\nDescribe the bug.\n\nBe brief.\n-->\n{TITLE}",
    "code comments": f"// from the tracker\n/* 7 */\n{TITLE}",
    "tags": f"<task>\n{TITLE}\n</task>",
    "fence first": f"```\nTraceback\n```\n\n{TITLE}",
    "all fenced": f"```markdown\n# {TITLE}\n\nMore.\n```",
    "json": f'{{\n "id": "T 7",\n "Title": "{TITLE}"\n}}',
    "nested json": f'[{{"key": "T-7", "fields": {{"summary": "{TITLE}\\nMore."}}}}]',
    "fenced json": f'```json\n{{"task": "{TITLE}"}}\n```',
    "json then prose": f'{{"error": "it broke"}}\n\n{TITLE}',
}


@pytest.mark.parametrize("form", FORMS)
def test_the_title_is_found_behind_markup(form):
    for task in (FORMS[form], "\ufeff" + FORMS[form].replace("\n", "\r\n")):
        assert Request(task).title == TITLE


@pytest.mark.parametrize(
    "line", ["#12 is back", "__init__ hides *.py and *.md", "[api] Fix a[0](b)", "Task", "???", "{"]
)
def test_a_plain_line_is_its_own_title(line):
    assert Request(line).title == line


@pytest.mark.parametrize("form", ["yaml title", "json", "html comment"])
def test_a_file_saved_on_windows_arrives_whole_and_names_the_run(project, form):
    project.engine("a", "echo 1 > x.txt")
    task = FORMS[form]
    project.write({"task.md": task.replace("\n", "\r\n").encode("utf-8-sig")}, project.root)

    run = project.json("run", "-F", str(project.root / "task.md"), "--fleet=a")

    assert (run["title"], run["id"][:-5]) == (TITLE, "fix-the-login-page")
    assert task in project.prompt("a implement")


def test_front_matter_in_an_argument_is_not_taken_for_a_flag(project):
    project.engine("a", "echo 1 > x.txt")

    assert project.run("--fleet=a", task=FORMS["yaml title"])["title"] == TITLE


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_refused_with_the_remedy(project, encoding):
    project.write({"task.md": TITLE.encode(encoding)})

    assert "ave it as UTF-8" in project.cli("run", "-F", "task.md", code=2).stderr
