import functools
import hashlib
import http.server
import io
import shutil
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import download
from fedjax_sim.data.catalog import DATASETS
from fedjax_sim.data.download import RemoteFile
from fedjax_sim.data.loading import load_data

TWEETS = "".join(f'"4","1","Mon","NO_QUERY","u{i}","nice day"\n' for i in range(10))


@pytest.fixture
def server(tmp_path, write, monkeypatch):
    """Serves tmp_path on loopback. It has a `url`, and `asked` lists the paths requested."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write("inner/tweets.csv", TWEETS)
    shutil.make_archive(tmp_path / "tweets", "zip", tmp_path, "inner")
    write("quota.csv", "<!DOCTYPE html><p>Try again later</p>")

    monkeypatch.setattr(download, "_WAITS", (0, 0))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not running.faults:
                super().do_GET()
            elif (fault := running.faults.pop(0)) == "cut":
                self.send_response(200)
                self.send_header("Content-Length", "1000")
                self.end_headers()
                self.wfile.write(TWEETS[:100].encode())
            elif fault != "silence":
                self.send_error(fault)

        def log_request(self, code="-", size="-"):
            running.asked.append(self.path)

    running = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    )
    running.url, running.asked = f"http://127.0.0.1:{running.server_port}", []
    running.faults = []  # what the next requests meet
    threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
    yield running
    running.shutdown()
    running.server_close()


def publish(monkeypatch, **sources):
    monkeypatch.setattr(download, "SOURCES", {"sent140": {k: (v,) for k, v in sources.items()}})


def test_a_set_is_downloaded_once_checked_and_unpacked(
    server, cache, tmp_path, monkeypatch, capsys
):
    checksum = hashlib.sha256((tmp_path / "tweets.zip").read_bytes()).hexdigest()
    publish(monkeypatch, first=RemoteFile(f"{server.url}/tweets.zip", checksum))
    assert load_data("sent140").num_examples == load_data("sent140", data_seed=1).num_examples == 10
    assert server.asked == ["/tweets.zip"]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "checksum"), [("gone.zip", None), ("tweets.zip", "0" * 64), ("quota.csv", None)]
)
def test_the_second_source_stands_in_and_is_then_kept(server, cache, monkeypatch, name, checksum):
    first, second = (
        RemoteFile(f"{server.url}/{name}", checksum),
        RemoteFile(f"{server.url}/inner/tweets.csv"),
    )
    publish(monkeypatch, first=first, second=second)
    assert load_data("sent140").num_examples == load_data("sent140", data_seed=1).num_examples == 10
    assert server.asked == [f"/{name}", "/inner/tweets.csv"]
    assert "the second copy of sent140" in load_data("sent140").notes[0]
    assert not list(cache.glob("downloads/sent140/first/*"))


@pytest.mark.parametrize("fault", [503, 429, "cut", "silence"])
def test_a_failure_that_may_pass_is_tried_again(server, cache, monkeypatch, fault):
    publish(monkeypatch, only=RemoteFile(f"{server.url}/inner/tweets.csv"))
    server.faults += [fault] * 5
    with pytest.raises(UsageError, match="Could not download"):
        load_data("sent140")
    assert len(server.faults) == 2
    assert load_data("sent140").num_examples == 10


def test_another_population_comes_only_on_request(server, cache, write, monkeypatch):
    write("more.csv", TWEETS * 2)
    usual, other = (RemoteFile(f"{server.url}/{name}") for name in ("more.csv", "tweets.zip"))
    publish(monkeypatch, stanford=usual, huggingface=other)
    server.faults += [503] * 3
    with pytest.raises(UsageError, match="--download_from=huggingface, for a copy that lacks"):
        load_data("sent140")
    assert "/tweets.zip" not in server.asked
    assert load_data("sent140", download_from="huggingface").num_examples == 10
    assert load_data("sent140").num_examples == 20
    with pytest.raises(UsageError, match="Did you mean 'stanford'"):
        load_data("sent140", download_from="standford")
    with pytest.raises(UsageError, match="nothing is downloaded"):
        load_data("synthetic", download_from="stanford")


@pytest.mark.parametrize(
    ("dataset", "labels"), [("cifar10", ["label"]), ("cifar100", ["fine_label", "coarse_label"])]
)
def test_hugging_faces_cifar_has_the_official_test_set(
    server, cache, tmp_path, monkeypatch, dataset, labels
):
    def picture(shade):
        Image.new("RGB", (32, 32), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    names = [remote.file_name for remote in download.SOURCES[dataset]["huggingface"]]
    for name, shades in zip(names, (range(8), range(8, 10)), strict=True):
        columns = {
            label: [shade // (1 + at) for shade in shades] for at, label in enumerate(labels)
        }
        pq.write_table(pa.table({"img": [*map(picture, shades)], **columns}), tmp_path / name)
    local = tuple(RemoteFile(f"{server.url}/{name}") for name in names)
    monkeypatch.setattr(download, "SOURCES", {dataset: {"huggingface": local}})
    data = load_data(dataset, num_clients=2)
    assert (len(data.splits["train"]), data.num_classes) == (8, int(dataset.removeprefix("cifar")))
    assert data.server_test["y"].tolist() == data.server_test["x"][:, 0, 0, 0].tolist() == [8, 9]


def test_offline_the_message_says_what_to_put_where(server, cache, tmp_path, monkeypatch):
    publish(monkeypatch, only=RemoteFile(f"{server.url}/tweets.zip"))
    server.shutdown()
    server.server_close()
    with pytest.raises(UsageError) as caught:
        load_data("sent140")
    folder = cache / "downloads/sent140/only"
    assert str(folder) in str(caught.value)
    assert f"tweets.zip from {server.url}/tweets.zip" in str(caught.value)
    shutil.copy(tmp_path / "tweets.zip", folder)
    assert load_data("sent140").num_examples == 10


def test_a_store_is_reused_until_the_downloaded_file_is_replaced(server, cache, monkeypatch):
    publish(monkeypatch, only=RemoteFile(f"{server.url}/inner/tweets.csv"))
    assert load_data("sent140").num_examples == load_data("sent140").num_examples == 10
    assert len(list(cache.glob("stores/*"))) == 1
    (cache / "downloads/sent140/only/tweets.csv").write_text(TWEETS * 2)
    assert load_data("sent140").num_examples == 20


def test_every_published_set_has_a_source():
    assert set(download.SOURCES) == set(DATASETS) - {"synthetic", "custom"}
    for dataset, source in download.ON_REQUEST:
        assert list(download.SOURCES[dataset]).index(source) > 0
