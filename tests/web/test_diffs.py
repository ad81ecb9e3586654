import html
import re

from cyberined.web.diffs import PART_LINES, Diff


def rows_of(file):
    return [row for start in range(0, file.length, PART_LINES) for row in file.rows(start)]


def test_each_row_is_the_files_own_line_whatever_its_name_and_content(project):
    old = [f'x{n} = \'<{n}>\' & """' for n in range(400)]
    new = [f"++ {line}" if n % 9 == 0 else line for n, line in enumerate(old) if n % 50]
    new[100:100] = ["diff --git a/x b/x", "@@ -1 +1 @@", "\t", "", "y" * 2000]
    project.commit({"a b/b/c.py": "\n".join(old), "moved": "same\n" * 9, "gone": "x\n"})
    project.git("mv", "moved", "there")
    project.git("rm", "-q", "gone")
    others = {"bin": b"\0", "new\nline": "a\r\nb\u202e\u200b\x0cc\n", "run": "#!/bin/sh\n"}
    project.write({"a b/b/c.py": "\n".join(new), **others})
    project.git("add", ".")
    project.git("diff", "--cached", "-M", "--output=../diff")

    files = {one.path: one for one in Diff((project.root / "diff").read_bytes().decode()).files}

    assert {path: one.remarks for path, one in files.items()} == {
        "a b/b/c.py": [],
        "bin": ["new file", "binary"],
        "gone": ["deleted"],
        '"new\\nline"': ["new file"],
        "run": ["new executable"],
        "there": ["renamed from moved"],
    }
    assert [row.code for row in rows_of(files['"new\\nline"'])[1:]] == ["a␍", r"b\u202e\u200b\x0cc"]
    code = files["a b/b/c.py"]
    rows = [row for row in rows_of(code) if row.kind != "note"]
    for row in rows:
        shown = html.unescape(re.sub(r'</span>|<span class="\w">', "", str(row.code)))
        assert {shown} == {side[at - 1] for side, at in ((old, row.old), (new, row.new)) if at}
    assert any('<span class="s">' in row.code for row in rows[PART_LINES:])
    counted = project.git("diff", "--cached", "--numstat", "a b").split()[:2]
    assert [str(code.added), str(code.removed)] == counted
