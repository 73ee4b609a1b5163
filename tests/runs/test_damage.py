"""Damage to a run folder is refused by the file's name, or is repaired. It never goes unnoticed."""

import re
import shutil

import pytest

import fedjax_sim as fs
from fedjax_sim.records.reader import RunFolder
from tests.runs import resumable
from tests.runs.resumable import abandon, contents, job

LAST = "checkpoints/000000004"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A run that finished after 4 rounds, one that was killed after 5, and one of 6."""
    root = tmp_path_factory.mktemp("originals")
    with pytest.MonkeyPatch.context() as patch:
        resumable.use_store("disk", patch.setattr)
        job(root / "finished", 4, checkpoint_every=2).execute()
    abandon(job(root / "killed", 6, checkpoint_every=2), 5)
    job(root / "whole", 6).execute()
    return root


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "run")


def change(path):
    content = bytearray(path.read_bytes())
    digits = [found.start() for found in re.finditer(rb"(?<=\.\d)\d", content)] or [-5]
    content[digits[-1] if path.suffix in (".json", ".csv") else len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


def cut(path):
    content = path.read_bytes()
    whole_lines = content.rstrip().rfind(b"\n") + 1
    path.write_bytes(content[: whole_lines if path.suffix == ".csv" else len(content) // 2])


def remove(path):
    path.unlink()


def newest(folder, pattern):
    paths = [path for path in folder.glob(pattern) if path.is_file()]
    return max(paths, key=lambda path: (path.stem.rpartition("-")[2], path.stat().st_size))


@pytest.mark.parametrize("damage", [change, cut, remove])
@pytest.mark.parametrize(
    ("run", "pattern"),
    [
        ("killed", f"{LAST}/state/*/d/*"),
        ("killed", f"{LAST}/progress.json"),
        ("killed", "rounds.csv"),
        ("killed", "clients/*1-*"),
        ("finished", f"{LAST}/rows.npy"),
        ("finished", "client_state/0/*"),
        ("finished", "params.npz"),
    ],
)
def test_a_run_does_not_go_on_from_a_damaged_file(originals, tmp_path, run, pattern, damage):
    folder = shutil.copytree(originals / run, tmp_path / "run")
    damage(path := newest(folder, pattern))
    before = contents(folder)
    with pytest.raises(fs.UsageError, match=re.escape(str(path))):
        job(folder, 6).execute()
    assert contents(folder) == before


def test_the_advice_for_damaged_results_repairs_them(originals, finished):
    cut(finished / "params.npz")
    with pytest.raises(fs.UsageError, match=r"params\.npz is no longer.*Delete .*summary\.json"):
        job(finished, 4).execute()
    (finished / "summary.json").unlink()
    job(finished, 4).execute()
    resumable.assert_same_run(finished, originals / "finished")


def test_readers_refuse_lost_rows_and_warn_of_an_edit(finished, caplog):
    change(finished / "summary.json")
    change(finished / "rounds.csv")
    assert len(RunFolder(finished).rounds()) == 4
    assert "summary.json is no longer" in caplog.text and "rounds.csv is no longer" in caplog.text
    cut(finished / "rounds.csv")
    with pytest.raises(fs.UsageError, match=r"rounds\.csv is no longer as it was written"):
        RunFolder(finished).rounds()
    shutil.rmtree(finished / "clients")
    with pytest.raises(fs.UsageError, match=r"clients/rounds-.* is missing"):
        RunFolder(finished).clients()


def test_without_checksums_a_cut_file_is_still_refused_and_a_removed_one_is_named(
    originals, finished, caplog
):
    for path in finished.rglob("checksums.json"):
        path.unlink()
    for path in (finished / "rounds.csv", newest(finished, "clients/*")):
        cut(path)
        with pytest.raises(fs.UsageError, match=f"{path.name}.*move it away"):
            job(finished, 6).execute()
        path.unlink()
    shutil.rmtree(finished / "clients")
    job(finished, 6).execute()
    assert "rounds.csv is missing" in caplog.text and "clients is missing" in caplog.text
    resumable.assert_same_params(finished, originals / "whole")


def test_a_folder_with_only_hidden_files_is_as_good_as_an_empty_one(tmp_path):
    (tmp_path / ".gitkeep").touch()
    assert job(tmp_path, 0).execute()["status"] == "finished"
    assert (tmp_path / ".gitkeep").exists()
