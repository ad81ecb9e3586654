"""No job sees a forge's token."""

TOKEN = "5d41402abc4b2a76b9719d911017c592aa00bb11"


def test_a_job_finds_the_token_in_no_variable_and_no_login_file(project):
    project.needs_sandbox()
    elsewhere = project.root / "elsewhere"
    in_home = (".config/glab-cli/config.yml", ".config/tea/config.yml", ".config/hub", "dots/hosts")
    in_home += (".config/opencode/opencode.json",)
    in_home += (".mozilla/firefox/a/cookies", ".config/chromium/Default/Cookies")
    moved = ("gh/hosts.yml", "glab/config.yml", "data/forgejo-cli/keys.json")
    moved += ("codex/auth.json", "gemini/.gemini/oauth_creds.json")
    project.write(dict.fromkeys(in_home, f"token: {TOKEN}\n"), project.home)
    project.write(dict.fromkeys(moved, f"token: {TOKEN}\n") | {"gh/other": "seen\n"}, elsewhere)
    (project.home / ".config/gh").mkdir()
    (project.home / ".config/gh/hosts.yml").symlink_to(project.home / "dots/hosts")
    project.git("remote", "add", "origin", f"https://me:{TOKEN}@127.0.0.1/team/app.git")
    project.git("config", "credential.helper", f"!f() {{ echo password={TOKEN}; }}; f")
    for key, value in {
        f"url.https://{TOKEN}@127.0.0.1/.insteadOf": "forge:",
        "http.https://127.0.0.1/.extraHeader": f"Authorization: Bearer {TOKEN}",
    }.items():
        project.git("config", "--global", key, value)
    project.env |= {
        "ROBOT": TOKEN,
        "COPY": TOKEN,
        "GH_CONFIG_DIR": str(elsewhere / "gh"),
        "GLAB_CONFIG_DIR": str(elsewhere / "glab"),
        "XDG_DATA_HOME": str(elsewhere / "data"),
        "CODEX_HOME": str(elsewhere / "codex"),
        "GEMINI_CLI_HOME": str(elsewhere / "gemini"),
    }
    project.configure_user(forge={"token_env": "ROBOT"}, pass_env=["ROBOT"])
    places = '"$HOME" "$GH_CONFIG_DIR" "$GLAB_CONFIG_DIR" "$XDG_DATA_HOME"'
    places += ' "$CODEX_HOME" "$GEMINI_CLI_HOME"'
    look = f'{{ env; git config --list; grep -RhsI "" {places}; true; }} >> "$DESK/seen"'
    project.engine("a", f"{look}; echo done > a.txt")
    project.run("--fleet=a", f"--check={look}")
    seen = (project.desk / "seen").read_text()
    assert "\nseen\n" in seen
    assert "url.https://127.0.0.1/.insteadof=forge:" in seen
    assert TOKEN not in seen


def test_the_token_is_redacted_whatever_its_variable_is_called(project):
    project.env["ROBOT"] = TOKEN
    project.configure_user(forge={"token_env": "ROBOT"})
    (project.desk / "found").write_text(TOKEN)
    project.engine("a", 'echo "found $(cat "$DESK/found")"; echo done > a.txt')
    project.run("--fleet=a")
    logs = project.cli("logs", "r").stdout
    assert "found [redacted]" in logs
    assert TOKEN not in logs + project.git("log", "--all", "--patch")

    request = project.git("commit-tree", "-p", "main", "-m", f"Use {TOKEN}", "main^{tree}")
    project.git("update-ref", "refs/cyberine/requests/s", request)
    project.configure(fleet=["a"])
    assert "holds a secret, in its text" in project.cli("resume", "s", code=1).stdout
    assert TOKEN not in project.git("log", "--all", "--patch")
