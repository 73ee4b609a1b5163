"""What release 0.1.0 stored opens whole, and resumes to that release's own unbroken results."""

import shutil
from pathlib import Path

import pytest

import fedjax_sim as fs
from tests.release import samples
from tests.release.commands import command
from tests.release.expected import HERE, assert_matches, of_release
from tests.release.samples import EXTENDED_ROUNDS, ROUNDS, RUNS, STORES, SWEEPS


@pytest.fixture(autouse=True)
def in_a_copy_of_the_samples(tmp_path, monkeypatch):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def files_in(folder):
    """Each file's bytes and time of change. Locks are left out, since taking one may touch it."""
    found = [path for path in Path(folder).rglob("[!.]*") if path.is_file()]
    assert found
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def assert_resumed_from(folder, stored):
    """The stored checkpoint is still there, which it would not be after training from the start."""
    model = fs.load_run(folder, checkpoint=stored["round"]).model()
    assert samples.flattened(model) == stored["params"]


@pytest.mark.parametrize("name", RUNS | SWEEPS)
def test_the_records_and_the_global_models_open(name):
    before = files_in(name)
    assert_matches(samples.read(name), of_release(name)["stored"])
    assert_matches(samples.read_report(name), of_release(name)["report"])
    assert files_in(name) == before


@pytest.mark.parametrize("name", STORES)
def test_a_prepared_store_opens(name):
    assert_matches(samples.read_data(fs.load_data(STORES[name], name)), of_release(name))


def test_a_saved_partition_gives_each_client_the_same_examples():
    data = fs.load_data(**samples.CLINICS, partition="file:partition.json", standardize=False)
    assert_matches(samples.read_data(data), of_release("partition"))


@pytest.mark.slow
def test_runs_and_sweeps_get_a_report_page():
    command("fedjax-sim report private timed_top_k stopped_scaffold comparison --out=page.html")
    page = Path("page.html").read_text(encoding="utf-8").lower()
    assert [name for name in ("scaffold", "fedprox", "fedadam") if name not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_its_checkpoint_and_resumes_to_the_unbroken_run(name):
    expected = of_release(name)
    assert_matches(samples.read_state(name), expected["stored_state"])
    RUNS[name].train(EXTENDED_ROUNDS)
    assert_resumed_from(name, expected["stored"])
    assert_matches(samples.read_run(name), expected["unbroken"])
    assert_matches(samples.read_state(name), expected["unbroken_state"])


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_resumes_to_the_unbroken_sweep(name):
    expected = of_release(name)
    SWEEPS[name].train(EXTENDED_ROUNDS)
    for trial, stored in expected["stored"]["trials"].items():
        assert_resumed_from(Path(name, "trials", trial), stored)
    assert_matches(samples.read_sweep(name), expected["unbroken"])


@pytest.mark.slow
def test_a_finished_run_trains_nothing():
    before = files_in("fedadam")
    RUNS["fedadam"].train(ROUNDS)
    assert files_in("fedadam") == before


@pytest.mark.slow
def test_a_finished_sweep_reruns_no_trial():
    before = files_in("comparison/trials")
    SWEEPS["comparison"].train(ROUNDS)
    assert files_in("comparison/trials") == before
    assert_matches(samples.read_sweep("comparison"), of_release("comparison")["stored"])


@pytest.mark.slow
def test_an_unfinished_sweep_trains_only_its_unfinished_trials():
    trials = fs.read_sweep("stopped_sweep").trials
    finished = [trial.folder for trial in trials if trial.status == "finished"]
    assert 0 < len(finished) < len(trials)
    before = [files_in(folder) for folder in finished]
    SWEEPS["stopped_sweep"].train(ROUNDS)
    assert [files_in(folder) for folder in finished] == before
    resumed = fs.read_sweep("stopped_sweep").trials
    assert {trial.folder: trial.status for trial in resumed} == {
        trial.folder: "finished" for trial in trials
    }
