"""A file that is wholly a key or a store of secrets is kept outside git, and named."""

import base64
import shutil
import subprocess

import pytest

from cyberined.model.doubts import Doubt
from tests import made_up

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the keys")

MAKE_KEYS = """
openssl genrsa -out rsa.pem 2048
openssl req -x509 -key rsa.pem -subj /CN=test -out cert.pem
openssl x509 -in cert.pem -outform der -out cert.der
openssl rsa -in rsa.pem -traditional -outform der -out pkcs1.key
openssl pkcs8 -topk8 -nocrypt -in rsa.pem -outform der -out server.key
openssl pkcs8 -topk8 -passout pass:word -in rsa.pem -outform der -out encrypted
openssl pkcs8 -topk8 -passout pass:word -v1 PBE-SHA1-3DES -in rsa.pem -outform der -out legacy
openssl ecparam -name prime256v1 -genkey -noout -outform der -out sec1
openssl genpkey -algorithm ed25519 -outform der -out ed25519
openssl pkcs12 -export -inkey rsa.pem -in cert.pem -passout pass: -out client.p12
cp client.p12 bundle
echo '{"resources":[{"password":"in-the-state"}]}' > terraform.tfstate
printf '{\n"version": 4,\n"terraform_version": "1.5.0",\n"value": "in-the-state"\n}' > pulled.json
rm *.pem
"""


@pytest.fixture
def keys(project):
    (directory := project.desk / "keys").mkdir()
    subprocess.run(["sh", "-ec", MAKE_KEYS], cwd=directory, check=True, capture_output=True)
    project.configure(fleet=["a"], check="true")
    return directory


def stored(project, keys):
    """Name the files that git has, reachable or not."""
    blobs = project.git("cat-file", "--batch-all-objects", "--batch-check")
    return [one.name for one in keys.iterdir() if project.git("hash-object", str(one)) in blobs]


def test_each_is_only_in_the_directory_that_the_doubt_names(project, keys):
    project.engine("a", "cp $DESK/keys/* .")

    run = project.run(code=3)

    [doubt] = run["doubts"]
    assert set(doubt["paths"]) == {one.name for one in keys.iterdir()} - {"cert.der"}
    for name in doubt["paths"]:
        [copy] = project.kept_on_disk(name)
        assert copy.read_bytes() == (keys / name).read_bytes()
        assert str(copy.parent) in run["reason"]
    assert copy.parent.name not in Doubt(**doubt).anonymous_detail
    assert str(copy.parent) in project.json("land", "r")["reason"]
    assert stored(project, keys) == ["cert.der"]
    assert project.kept("terraform.tfstate") == set()
    project.cli("gc", "--older-than=0s")
    assert copy.exists()


def test_none_is_stored_from_a_stash_an_ignored_place_or_a_tracked_file(project, keys):
    project.commit({".gitignore": "bin/\nnode_modules/\n", "old.key": "none yet\n"})
    project.engine(
        "a",
        "cp $DESK/keys/* .; git stash -qu; git init -q nested; mkdir bin node_modules\n"
        "for to in bin node_modules nested; do cp $DESK/keys/* $to; done\n"
        "cp $DESK/keys/sec1 old.key; touch x.txt",
    )

    run = project.run("--land", code=3)

    assert stored(project, keys) == ["cert.der"]
    assert all(map(project.kept_on_disk, ["old.key", "bin/sec1", "node_modules/sec1"]))
    assert f"its work is at {run['jobs'][0]['ref']}" in run["reason"]


def test_none_is_stored_from_a_request(project, keys):
    project.engine("a", "touch x.txt")
    refusal = project.cli("run", "Deploy", f"--attach={keys / 'sec1'}", code=2)
    shutil.copy(keys / "sec1", project.git("rev-parse", "--show-toplevel"))

    run = project.run("--dirty")

    assert "holds a secret" in refusal.stderr
    assert "sec1" in run["notices"][0]
    assert stored(project, keys) == []


def test_a_key_in_base64_is_redacted_unless_the_project_tracks_it(project, keys):
    old, new = made_up.private_key(), made_up.private_key(1)
    tracked, secret = (base64.b64encode(key.encode()).decode() for key in (old, new))
    project.commit({"old.pem": old, "old.p12": "a store\n"})
    project.engine(
        "a", f"cp old.p12 new.p12; echo a: {tracked} > a.yaml; cp $DESK/secret.yaml b.yaml"
    )
    project.write({"secret.yaml": f"b: {secret}\n"}, project.desk)

    run = project.run("--land", code=3)

    assert [doubt["kind"] for doubt in run["doubts"]] == ["secret"]
    assert project.kept("a.yaml") == {f"a: {tracked}\n"}
    assert project.kept("b.yaml") == {"b: [redacted]\n"}
    assert project.kept("new.p12") == {"a store\n"}


@pytest.mark.parametrize("name", ["encrypted", "terraform.tfstate"])
def test_none_is_stored_from_history_in_which_it_was_deleted_again(project, keys, name):
    project.configure_user(sandbox="off")
    project.git("clone", "-q", ".", str(theirs := project.root / "theirs"))
    shutil.copy(keys / name, theirs)
    project.execute(
        "sh",
        "-ec",
        f"git add .; git commit -m Add; git rm {name}; : > t.txt; git add .; git commit -m Gone",
        cwd=theirs,
    )
    project.engine(
        "a",
        f"set -e; git pull -q {theirs} main; cp $DESK/keys/bundle .; git add .; git commit -m A\n"
        "git rm -q bundle; git commit -qm Remove",
    )

    project.run("--land")

    assert (project.read("t.txt"), stored(project, keys)) == ("", [])


@pytest.mark.parametrize(("work", "code"), [("git commit -qam All", 0), ("echo >> dev.jks", 3)])
def test_one_that_setup_rewrites_is_no_work_of_the_agents(project, work, code):
    project.commit({"dev.jks": "a template\n"})
    project.configure(fleet=["a"], check="true", setup="echo made-by-setup > dev.$(echo jks)")
    project.engine("a", f"touch x.txt; {work}")

    run = project.run(code=code)

    assert [doubt["paths"] for doubt in run["doubts"]] == [["dev.jks"]] * bool(code)
    assert project.read("dev.jks") == "a template\n"
    assert project.git("hash-object", "--stdin", stdin="made-by-setup\n") not in project.objects()


def test_what_git_is_not_to_have_of_a_stash_is_kept_outside_it(project):
    files = {"a.env": "DB=no-known-form\n", "notes": made_up.token(), made_up.token(1): "1\n"}
    project.write(files, project.desk / "files")
    project.engine("a", "cp -a $DESK/files/. .; git stash -qu; touch x.txt")

    run = project.run("--fleet=a", "--check=true", code=3)

    assert "a.env in stash-0 (kept outside git" in run["doubts"][0]["detail"]
    kept = project.home.glob(".local/state/cyberine/*/kept/r/*/*")
    assert {one.read_text() for one in kept} == set(files.values())
    objects = project.objects()
    assert not any(one in objects for one in ("no-known-form", made_up.token(), made_up.token(1)))


def test_a_copy_of_a_tracked_one_lands_under_any_name(project):
    project.commit({"old.p12": "a store\n"})
    project.engine("a", """cp old.p12 '"a\\b\nc.p12'; cp old.p12 ' z.p12'""")

    assert project.run("--fleet=a", "--check=true")["doubts"] == []
