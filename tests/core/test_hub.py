"""Finding a checkpoint's files, on a Hub of the test's own."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import checkpoint_file, checkpoint_json

CONTENT = b'{"model_type": "gpt2"}'
ERRORS = {"/us/model/": (404, "EntryNotFound"), "/us/gated/": (403, "GatedRepo")}
ERRORS["/us/mirrored/"] = (404, "")


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ERRORS.get(self.path.partition("resolve")[0], (404, "RepoNotFound"))
        found = self.path.startswith("/us/model/") and self.path.endswith("/config.json")
        self.send_response(200 if found else status)
        headers = (
            {"ETag": '"1"', "Content-Length": len(CONTENT)} if found else {"X-Error-Code": code}
        )
        for name, value in (headers | {"X-Repo-Commit": "a" * 40}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def use_port(tmp_path, monkeypatch):
    def use(port):
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's tries
    return use


@pytest.fixture
def hub(use_port):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        use_port(server.server_port)
        yield
        server.shutdown()


def test_without_a_network_only_what_was_downloaded_is_found(hub, use_port, caplog):
    assert checkpoint_json("us/model", "config.json") == {"model_type": "gpt2"}
    assert checkpoint_file("us/model", "vocab.txt") is None
    with socket.socket() as deaf:  # bound and not listening, so it refuses connections
        deaf.bind(("127.0.0.1", 0))
        use_port(deaf.getsockname()[1])
        assert checkpoint_file("us/model", "config.json").read_bytes() == CONTENT
        assert checkpoint_file("us/model", "vocab.txt") is None
        with pytest.raises(
            UsageError, match=r"Cannot download tokenizer\.json .* Check the network"
        ):
            checkpoint_file("us/model", "tokenizer.json")
    assert not caplog.text


def test_a_mirrors_plain_404_is_an_absent_file(hub):
    assert checkpoint_file("us/mirrored", "vocab.txt") is None


def test_a_revision_is_passed_on(hub, tmp_path):
    checkpoint_file("us/model@v2", "config.json")
    assert [path.name for path in tmp_path.glob("*/refs/*")] == ["v2"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("us/other", "neither a folder nor a model"),
        ("us/gated", "is gated"),
        ("./no/such/folder", "There is no folder"),
        (__file__, "is a file"),
    ],
    ids=["unknown", "gated", "folder", "file"],
)
def test_a_wrong_name_is_refused(name, message, hub):
    with pytest.raises(UsageError, match=message):
        checkpoint_file(name, "config.json")
