import functools
import hashlib
import http.server
import shutil
import threading

import pytest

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

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, code="-", size="-"):
            running.asked.append(self.path)

    running = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    )
    running.url, running.asked = f"http://127.0.0.1:{running.server_port}", []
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
    assert not list(cache.glob("downloads/sent140/first/*"))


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
