"""The cache is private and bounded, and notices damage. So do prepared stores."""

import os
import re
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from fedjax_sim.cli.main import execute
from fedjax_sim.core import checksums
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import disk, store
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import load_data


def table(first=0):
    return "client,v,y\n" + "".join(f"c{i % 3},{first + i},{i % 2}\n" for i in range(300))


def zipped(path, text):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("t.csv", text)
    return path


def zero_half(path):
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        file.write(bytes(size - size // 2))


def names(cache, kind="stores"):
    return set(os.listdir(cache / kind))


def test_copies_are_private_and_go_once_their_source_has_changed_or_gone(tmp_path, write, cache):
    load_data("custom", other := write("other.csv", table()))
    for first in range(3):
        load_data("custom", zipped(tmp_path / "t.zip", table(first)), data_seed=first)
    assert (len(names(cache)), len(names(cache, "unpacked"))) == (2, 1)
    assert [path for path in cache.rglob("*") if path.stat().st_mode & 0o077] == []
    before = names(cache)
    other.unlink()
    load_data("custom", tmp_path / "t.zip", data_seed=9)
    assert (len(names(cache)), len(names(cache) & before)) == (2, 1)


def test_past_the_bound_the_least_recently_used_goes(write, cache, monkeypatch):
    file, made = write("t.csv", table()), []
    for seed in range(3):
        load_data("custom", file, data_seed=seed)
        made += names(cache) - set(made)
        os.utime(cache / "stores" / made[-1] / ".sources.json", (seed, seed))
    size = sum(path.stat().st_size for path in cache.glob("stores/*/*"))
    monkeypatch.setenv("FEDJAX_SIM_CACHE_GB", str(1.1 * size / 1e9))
    (cache / "stores" / "mine").mkdir()
    load_data("custom", file, data_seed=0)
    load_data("custom", file, data_seed=3)
    assert (len(names(cache)), {*made, "mine"} - names(cache)) == (4, {made[1]})


def test_the_command_lists_and_clears(write, cache, capsys):
    load_data("custom", file := write("t.csv", table()))
    for name in ("compiled/a-cache", "downloads/adult/uci/adult.data"):
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_bytes(bytes(200_000))
    assert execute(["cache", "list"]) == 0
    listing = capsys.readouterr().out
    assert re.search(rf"stores/custom-\S+  from {re.escape(str(file))}\n", listing)
    assert re.search(
        r"0\.2 MB .* downloads/adult\n.*0\.2 MB .* compiled\n.* holds 0\.4 MB", listing
    )

    def left():
        return [path.name for path in cache.rglob("*") if path.is_file()]

    assert (execute(["cache", "clear"]), left()) == (0, ["adult.data"])
    assert (execute(["cache", "clear", "--downloads"]), left()) == (0, [])


@pytest.mark.parametrize("always_checked", [0, 10**6], ids=["large", "small"])
def test_a_half_zeroed_copy_is_made_again(tmp_path, cache, monkeypatch, always_checked):
    monkeypatch.setattr(store, "_ALWAYS_CHECKED_BYTES", always_checked)
    source = zipped(tmp_path / "t.zip", table())
    fingerprint = load_data("custom", source).fingerprint
    for pattern in ("stores/*/train.0.npy", "unpacked/*/*/t.csv"):
        zero_half(path := next(cache.glob(pattern)))
        os.utime(path, (0, 0))  # the clock may not have ticked since the file was written
    assert FederatedData.fingerprint.func(load_data("custom", source)) == fingerprint


def test_a_large_store_is_read_once_until_it_is_touched(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(store, "_ALWAYS_CHECKED_BYTES", 0)
    store.save_store(load_data(num_clients=3), folder := tmp_path / "store")
    store.open_store(folder)
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "of_file", lambda *_, **__: pytest.fail("It was read again."))
        store.open_store(folder)
    zero_half(folder / "test.0.npy")
    os.utime(folder / "test.0.npy", (0, 0))
    with pytest.raises(UsageError, match=r"test\.0\.npy is no longer as it was written"):
        load_data("custom", folder)


def test_no_changed_byte_in_a_prepared_store_changes_the_data_unnoticed(tmp_path, write):
    data, rng = load_data("custom", write("t.csv", table()), cache=False), np.random.default_rng(0)
    store.save_store(data, folder := tmp_path / "store")
    for path in folder.iterdir():
        original = path.read_bytes()
        for place in rng.integers(len(original), size=5):
            path.write_bytes(
                original[:place] + bytes([original[place] ^ 4]) + original[place + 1 :]
            )
            with pytest.raises(UsageError, match=re.escape(str(folder))):
                store.open_store(folder)
        path.write_bytes(original)


def test_a_store_goes_into_a_folder_with_hidden_files_and_spares_a_live_draft(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / ".gitkeep").touch()
    with disk.staged(tmp_path / "other") as draft:
        draft.write_text("being written")
        assert execute(["data", "prepare", "--num_clients=3", f"--out={tmp_path / 'store'}"]) == 0
    assert sorted(os.listdir(tmp_path)) == ["other", "store"]
    assert (tmp_path / "store" / ".gitkeep").exists()
    assert load_data("custom", tmp_path / "store").num_clients == 3


KILLED = """
import os, signal
from fedjax_sim.cli.main import main
os.fsync = lambda _: signal.raise_signal({})
main()
"""


@pytest.mark.slow
def test_a_killed_preparation_is_cleaned_up(tmp_path):
    arguments = ["data", "prepare", "--num_clients=3", f"--out={tmp_path / 'store'}"]

    def killed(number):
        command = [sys.executable, "-c", KILLED.format(int(number)), *arguments]
        return subprocess.run(command, capture_output=True).returncode, len(os.listdir(tmp_path))

    assert killed(signal.SIGTERM) == (143, 0)
    assert killed(signal.SIGKILL) == (-9, 1)
    assert (execute(arguments), os.listdir(tmp_path)) == (0, ["store"])


@pytest.mark.slow
def test_a_store_that_another_process_uses_stays(write, cache):
    load_data("custom", write("t.csv", table()))
    command = [sys.executable, "-m", "fedjax_sim", "cache", "clear"]
    assert "it is in use" in subprocess.check_output(command, text=True)
    assert len(names(cache)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["--help"], ["data", "prepare", "--dataset=custom", "--data=t.csv"]]
)
def test_a_closed_pipe_gives_the_usual_status(arguments, write, cache, tmp_path, pytestconfig):
    write("t.csv", table() + "alone,1,1\n")  # a client that is dropped, with a note through rich
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    command = [sys.executable, "-m", "fedjax_sim", *arguments]
    status = subprocess.call(command, stdout=writer, stderr=writer, cwd=tmp_path, env=environment)
    os.close(writer)
    assert status == 141
