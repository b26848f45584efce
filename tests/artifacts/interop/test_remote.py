"""Sources and exports by URL, against servers on loopback."""

import hashlib
import io
import os
import tarfile
import zipfile

import pytest
from foreign_files import d4rl, diffusion_policy, imitation
from projects import call
from remote_servers import Bucket, Hub, Web, serving

from demoflow.artifacts import open_dataset
from demoflow.artifacts.interop.remote.sources import local_path
from demoflow.artifacts.store.workspace import Workspace
from demoflow.rl_core.base.errors import DemoflowError, InputError, StageError
from demoflow.rl_core.base.redaction import redact

pytest.importorskip("s3fs")

DATA = bytes(range(1, 251)) * 1000


@pytest.fixture(autouse=True)
def nothing_but_loopback(monkeypatch, tmp_path):
    """No client may find the user's own credentials, proxies or endpoints."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "HF_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    (tmp_path / "empty").touch()
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "empty"))
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "HF_HOME": tmp_path / "hf",
        "HF_TOKEN": "dummy",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "DEMOFLOW_WORKSPACE": tmp_path / "workspace",
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def web():
    with serving(Web) as server:
        server.objects["a.bin"] = DATA
        yield server


@pytest.fixture
def bucket(monkeypatch):
    with serving(Bucket) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        server.prefix, server.root = "lab/demos/", "s3://lab/demos"
        yield server


@pytest.fixture
def hub(monkeypatch):
    with serving(Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        # It reads these once, when it is imported.
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        server.prefix, server.root = "", "hf://datasets/lab/demos"
        yield server


def fetch(source):
    workspace = Workspace.find()
    return local_path(str(source), workspace.root.parent, workspace)


def test_an_object_is_fetched_again_only_when_it_has_changed(web):
    url = f"{web.url}/a.bin"
    assert fetch(f"{url}?X-Amz-Signature=1").read_bytes() == DATA
    assert fetch(f"{url}?X-Amz-Signature=2").read_bytes() == DATA
    assert web.sent == {"a.bin": len(DATA)}
    web.objects["a.bin"] = DATA[::-1]
    assert fetch(url).read_bytes() == DATA[::-1]

    fetch(url).write_bytes(DATA)  # a damaged copy
    assert fetch(url).read_bytes() == DATA[::-1]
    web.tags = False  # no way to tell
    for data in (DATA, DATA[::-1]):
        web.objects["a.bin"] = data
        assert fetch(url).read_bytes() == data


@pytest.mark.parametrize(("ranges", "changed"), [(True, False), (False, False), (True, True)])
def test_a_cut_download_goes_on_if_it_can(web, ranges, changed):
    web.cut_at, web.ranges = 200_000, ranges
    with pytest.raises(StageError, match="Run again"):
        fetch(f"{web.url}/a.bin")
    (part,) = Workspace.find().root.glob("downloads/*.partial/" + "?" * 64)
    part.write_bytes(DATA[:100_000])  # how much arrives before a cut is a matter of timing
    web.objects["a.bin"], web.sent = DATA[::-1] if changed else DATA, {}
    assert fetch(f"{web.url}/a.bin").read_bytes() == web.objects["a.bin"]
    assert web.sent["a.bin"] == len(DATA) - 100_000 * (ranges and not changed)


def test_a_pin_needs_no_server_and_refuses_other_content(web, capsys):
    url, digest = f"{web.url}/a.bin", hashlib.sha256(DATA).hexdigest()
    fetch(url)
    assert f"#sha256={digest}" in capsys.readouterr().err
    web.objects["a.bin"], web.requests = b"other", []
    assert (fetch(f"{url}#sha256={digest}").read_bytes(), web.requests) == (DATA, [])
    with pytest.raises(InputError, match="not the pinned 1111"):
        fetch(f"{url}#sha256={'1' * 64}")


@pytest.mark.parametrize("kind", ["bucket", "hub"])
def test_a_folder_is_imported_and_only_its_changes_are_fetched(request, tmp_path, kind):
    server, store = request.getfixturevalue(kind), diffusion_policy(tmp_path / "store")
    for file in filter(lambda path: path.is_file(), store.rglob("*")):
        server.objects[server.prefix + file.relative_to(store).as_posix()] = file.read_bytes()
    outcome = call("data", "import", server.root, tmp_path / "a", "--json")
    assert (
        outcome.json["digest"]
        == call("data", "import", store, tmp_path / "b", "--json").json["digest"]
    )
    server.objects[f"{server.prefix}notes/new.txt"], server.sent = b"new", {}
    del server.objects[f"{server.prefix}data/state/0.0"]
    folder = fetch(server.root)
    assert server.sent == {f"{server.prefix}notes/new.txt": 3}
    assert not (folder / "data/state/0.0").exists()
    assert fetch(f"{server.root}/notes/new.txt").read_bytes() == b"new"
    assert fetch(f"{server.root}#path=notes/new.txt") == folder / "notes/new.txt"
    with pytest.raises(InputError, match="nothing there"):
        fetch(f"{server.root}/absent")


def test_an_export_goes_to_a_bucket_whole_or_not_at_all(bucket, tmp_path):
    call("data", "import", imitation(tmp_path / "a.npz"), tmp_path / "a")
    export = "data", "export", tmp_path / "a", bucket.root, "--format", "minari"
    bucket.read_only = "metadata.json"
    outcome = call(*export)
    assert (outcome.status, "denied" in outcome.stderr, bucket.objects) == (2, True, {})
    bucket.read_only = ()
    assert call(*export).status == 0
    assert "already exists" in call(*export).stderr
    back = call("data", "import", bucket.root, tmp_path / "b", "--json").json
    assert back["digest"] == open_dataset(tmp_path / "a").digest


def packed(kind, members):
    """`members` give a name its bytes, or the text that it is a link to."""
    data = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(data, "w") as archive:
            for name, content in members.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (0o120777 if isinstance(content, str) else 0o644) << 16
                archive.writestr(entry, content)
    else:
        with tarfile.open(fileobj=data, mode="w:gz") as archive:
            for name, content in members.items():
                entry, link = tarfile.TarInfo(name), isinstance(content, str)
                entry.type, entry.linkname = (tarfile.SYMTYPE, content) if link else (b"0", "")
                entry.size = 0 if link else len(content)
                archive.addfile(entry, None if link else io.BytesIO(content))
    return data.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_an_archive_is_unpacked_inside_its_folder(web, tmp_path, kind):
    members = {"set/README.md": b"", "set/demos.hdf5": d4rl(tmp_path / "a").read_bytes()}
    web.objects[f"set.{kind}"] = packed(kind, members)
    assert (
        call("data", "import", f"{web.url}/set.{kind}", tmp_path / "b", "--json").json["steps"] == 5
    )
    outside = tmp_path / "outside"
    for members in (
        {"../../../../outside": b"x"},
        {str(outside): b"x"},
        {"link": str(tmp_path), "link/outside": b"x"},
    ):
        (archive := tmp_path / f"bad.{kind}").write_bytes(packed(kind, members))
        with pytest.raises(DemoflowError, match=r"outside itself|is a link"):
            fetch(archive)
        assert not outside.exists()


def members_of(folder, prefix):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {f"{prefix}/{file.relative_to(folder)}": file.read_bytes() for file in files}


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
@pytest.mark.parametrize("by_url", [True, False])
def test_a_store_inside_an_archive_is_found_or_named(web, tmp_path, kind, by_url):
    one, other = diffusion_policy(tmp_path / "1", [2, 3]), diffusion_policy(tmp_path / "2", [7])
    names = iter(range(100))

    def take(members, fragment=""):
        web.objects["pusht"] = packed(kind, members)
        (tmp_path / "pusht").write_bytes(web.objects["pusht"])
        source = f"{web.url if by_url else tmp_path}/pusht{fragment}"
        return call("data", "import", source, tmp_path / f"out{next(names)}", "--json")

    members = members_of(one, "pusht/x.zarr") | {"pusht/plot.png": b"1", "notes.txt": b"1"}
    assert take(members).json["steps"] == take(members, "#path=pusht/x.zarr").json["steps"] == 5
    assert "holds no 'x.zarr'. It has: pusht/x.zarr." in take(members, "#path=x.zarr").stderr
    assert "not the pinned 1111" in take(members, f"#sha256={'1' * 64}").stderr
    members |= members_of(other, "pusht/y.zarr")
    assert (
        "holds pusht/x.zarr, pusht/y.zarr. Name the one to use with #path=" in take(members).stderr
    )
    assert take(members, "#path=pusht/y.zarr").json["steps"] == 7


def test_an_archive_of_shards_is_one_table_with_its_partitions(tmp_path):
    (archive := tmp_path / "logs.zip").write_bytes(packed("zip", {"logs\\unit=7\\a.csv": b"a\n1"}))
    assert (fetch(archive) / "unit=7" / "a.csv").read_bytes() == b"a\n1"
    archive.write_bytes(
        packed("zip", {"a.csv": b"a\n1", "b.h5": d4rl(tmp_path / "b").read_bytes()})
    )
    with pytest.raises(InputError, match=r"holds b\.h5, a\.csv"):
        fetch(archive)


def test_credentials_are_sent_and_never_shown_or_stored(web, bucket, tmp_path):
    web.objects["a.npz"] = imitation(tmp_path / "a.npz").read_bytes()
    host = web.url.replace("://", "://user:hunter1@")
    outcomes = [call("data", "import", f"{host}/a.npz?key=hunter2", tmp_path / "a")]
    assert {(path, bool(login)) for _, path, login in web.requests} == {
        ("/a.npz?key=hunter2", True)
    }
    for web.refuses in (403, 404, 500):
        outcomes.append(call("data", "import", f"{host}/a.npz?key=hunter2", tmp_path / "b"))
    outcomes.append(call("data", "import", "s3://id:hunter3/x@lab/a", tmp_path / "b"))
    assert [outcome.status for outcome in outcomes] == [0, 2, 2, 1, 2]
    assert not any("hunter" in outcome.stdout + outcome.stderr for outcome in outcomes)
    for path in tmp_path.rglob("*"):
        assert "hunter" not in str(path) and not (path.is_file() and b"hunter" in path.read_bytes())


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            "https://me:p@ss@host:8/a@b?sig=x&id=7#path=c",
            "https://***@host:8/a@b?sig=***&id=7#path=c",
        ),
        ('demos.source=["https://host/a?x", "b"]', 'demos.source=["https://host/a?***", "b"]'),
        (
            "a=https://u:p@host/a?x=1,https://u:p@host/b?x=2, c=3",
            "a=https://***@host/a?x=***,https://***@host/b?x=***, c=3",
        ),
        ("['http://host/a','http://u:p@host/b']", "['http://host/a','http://***@host/b']"),
        ("https://host/a?to=https://b&sig=x", "https://host/a?to=***&sig=***"),
        ("No file /home/https:/u:p@host/a?x=1.", "No file /home/https:/***@host/a?x=***."),
        ("hf://datasets/lab/demos@v2/a", "hf://datasets/lab/demos@v2/a"),
        ("why?/a@b.csv", "why?/a@b.csv"),
    ],
)
def test_what_is_hidden_of_a_url(given, shown):
    assert redact({"a": [given, 1]}) == {"a": [shown, 1]}
