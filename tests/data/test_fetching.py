"""`plbench download`, against a server on loopback."""

import base64
import hashlib
import io
import json
import random
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from filelock import FileLock

from plbench import InputError
from plbench.data.dataset import DATASETS
from plbench.data.fetching import Remote, fetch
from plbench.datasets import sources
from tests import layouts

DATA = random.Random(0).randbytes(400_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers.get("Range")
        server.ranges.append(asked)
        if self.path not in server.files:
            return self.send_error(404)
        data = server.files[self.path]
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        start = int(asked[6:-1]) if asked and server.resumes and self.headers.get("If-Range") == tag else 0
        self.send_response(206 if start else 200)
        headers = {"ETag": tag, "Content-Length": len(data) - start, **server.extra}
        headers |= {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Every publication points at it, so that no test can reach a publisher."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.ranges, server.cuts, server.extra, server.resumes = {"/data.csv": DATA}, [], [], {}, True
    server.remote = lambda name="data.csv", md5=None: Remote(f"http://127.0.0.1:{server.server_port}/{name}", md5)
    for name, publication in sources.PUBLICATIONS.items():
        files = tuple(server.remote(remote.name) for remote in publication.files)
        monkeypatch.setitem(sources.PUBLICATIONS, name, publication._replace(files=files))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("plbench.data.fetching.WAITS", (0, 0))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def archive(name, files):
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as zipped:
            for path, data in files.items():
                zipped.writestr(path, data)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz" if name.endswith(".gz") else "w") as tar:
            for path, data in files.items():
                member = tarfile.TarInfo(path)
                member.size, member.type = (0, tarfile.SYMTYPE) if data is None else (len(data), tarfile.REGTYPE)
                tar.addfile(member, io.BytesIO(data or b""))
    return buffer.getvalue()


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and ".downloads" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", ["coco2017", "voc2007", "openimages"])
def test_a_download_gives_what_the_reader_expects_and_is_not_repeated(tmp_path, server, command, name):
    origin, root, truth = tmp_path / "origin", tmp_path / "my data", layouts.random_truth(5, 20)
    layouts.write_coco(origin, "2017", list("abcdefghijklmnopqrst"), truth, truth)
    layouts.write_voc(origin / "voc", "VOC2007", *[np.where(truth, 1, -1)] * 2)
    layouts.write_openimages(origin, train_images=5, photos=False)
    files, remotes = contents(origin / name.replace("voc2007", "voc")), sources.PUBLICATIONS[name].files
    for number, remote in enumerate(remotes):
        server.files[f"/{remote.name}"] = archive(remote.name, dict(list(files.items())[number :: len(remotes)]))
    for _ in range(2):
        status, output, _ = command("download", name.upper(), "--data-root", root)
        assert status == 0 and f"--data-root '{root}'" in output and len(server.ranges) == len(remotes)
    assert json.loads(command("inspect", name, "--data-root", root, "--no-images", "--json")[1])["images"] == 5
    assert not list(root.rglob("*.part"))

    lost = next(path for path in root.rglob("*.*") if path.is_file() and ".downloads" not in path.parts)
    lost.unlink()
    assert command("download", name, "--data-root", root)[0] == 0 and lost.exists()


def test_every_dataset_has_links_or_directions(tmp_path, server, command):
    assert set(sources.PUBLICATIONS) == set(DATASETS.all()) - {"shapes"}
    status, output, _ = command("download", "nuswide", "--data-root", tmp_path)
    assert (
        status == 0 and output.count("https://") == 2 and f"{tmp_path}/nuswide should then hold Groundtruth/" in output
    )
    assert "built in" in command("download", "shapes")[1] and not server.ranges
    assert "Did you mean voc2007" in command("download", "voc207")[2]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_connection_is_taken_up_again(tmp_path, server, resumes):
    server.cuts, server.resumes = [2**17, 2**17], resumes
    fetch(server.remote(md5=hashlib.md5(DATA).hexdigest()), tmp_path)
    assert contents(tmp_path) == {"data.csv": DATA}
    assert server.ranges == [None, "bytes=131072-", f"bytes={262144 if resumes else 131072}-"]


@pytest.mark.parametrize("later", [DATA, DATA[::-1]], ids=["same", "changed"])
def test_a_later_run_goes_on_unless_the_file_has_changed(tmp_path, server, later):
    server.cuts = [2**17, 0, 0]
    with pytest.raises(InputError, match=r"Run this again to go on from 131\.1 kB"):
        fetch(server.remote(), tmp_path)
    assert contents(tmp_path) == {}
    server.files["/data.csv"] = later
    fetch(server.remote(), tmp_path)
    assert contents(tmp_path) == {"data.csv": later} and server.ranges[-1] == "bytes=131072-"


def test_checksums_come_from_the_list_or_the_server(tmp_path, server):
    with pytest.raises(InputError, match="did not have the published checksum"):
        fetch(server.remote(md5="0" * 32), tmp_path)
    server.extra = {"x-goog-hash": f"crc32c=AAAAAA==, md5={base64.b64encode(hashlib.md5(DATA).digest()).decode()}"}
    server.files["/data.csv"] = DATA[::-1]
    with pytest.raises(InputError, match=hashlib.md5(DATA).hexdigest()):
        fetch(server.remote(), tmp_path)
    assert contents(tmp_path) == {}
    server.files["/data.csv"] = DATA
    fetch(server.remote(), tmp_path)
    assert contents(tmp_path) == {"data.csv": DATA}


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
@pytest.mark.parametrize("entry", ["../../../outside", "{tmp}/outside", "a\\..\\..\\outside", "link"])
def test_an_archive_that_reaches_outside_is_not_unpacked(tmp_path, server, name, entry):
    name = "a.tar.gz" if entry == "link" else name
    files = {"fine": b"1", entry.format(tmp=tmp_path): None if entry == "link" else b"2"}
    server.files[f"/{name}"] = archive(name, files)
    with pytest.raises(InputError, match="nothing was unpacked"):
        fetch(server.remote(name), tmp_path / "root")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_a_damaged_archive_leaves_nothing(tmp_path, server, name):
    whole = archive(name, {"first": b"1", "second": DATA})
    server.files[f"/{name}"] = whole[:9000] + b"rot" + whole[9003:]
    with pytest.raises(InputError, match="is damaged"):
        fetch(server.remote(name), tmp_path)
    assert contents(tmp_path) == {}


def test_a_users_files_are_used_and_never_replaced(tmp_path, server):
    mine = {"a.zip": archive("a.zip", {"list": b"theirs", "other": b"1"}), "list": b"mine"}
    for name, data in mine.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match="nothing was replaced: list"):
        fetch(server.remote("a.zip"), tmp_path)
    assert contents(tmp_path) == mine
    (tmp_path / "list").unlink()
    fetch(server.remote("a.zip"), tmp_path)
    assert contents(tmp_path) == {**mine, "list": b"theirs", "other": b"1"} and not server.ranges


def test_other_obstacles_are_named(tmp_path, server, monkeypatch):
    with pytest.raises(InputError, match=r"404.*fetch the file yourself"):
        fetch(server.remote("gone.zip"), tmp_path)
    assert len(server.ranges) == 1
    with FileLock(tmp_path / ".downloads/data.csv.lock"), pytest.raises(InputError, match="Another process"):
        fetch(server.remote(), tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(InputError, match=r"needs 400\.0 kB, and the disk has 1\.0 kB"):
        fetch(server.remote(), tmp_path)
    server.extra = {"Content-Type": "text/html"}
    with pytest.raises(InputError, match="a web page"):
        fetch(server.remote(), tmp_path)
