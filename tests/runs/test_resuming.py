import errno
import json
import os
import shutil
import signal
import struct
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.runs.folder import disk_space, resuming, saving
from fedjax_sim.runs.settings.config import RunConfig
from fedjax_sim.runs.train import make_run
from tests import support
from tests.runs import resumable
from tests.runs.resumable import Interruption, abandon, checkpoints, contents, job, results

ROUNDS = 10


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder of a run that nothing interrupted."""
    folder = tmp_path_factory.mktemp("whole")
    job(folder, ROUNDS).execute()
    return folder


@pytest.mark.usefixtures("one_and_four_devices")
@pytest.mark.parametrize(
    ("first", "second"),
    [*zip(resumable.STORES, resumable.STORES, strict=True), ("host", "disk"), ("disk", "device")],
)
def test_a_run_goes_on_from_its_checkpoint_as_if_unbroken(
    first, second, whole, tmp_path, monkeypatch
):
    resumable.use_store(first, monkeypatch.setattr)
    abandon(job(tmp_path, ROUNDS, checkpoint_every=5), 8)
    with (tmp_path / "rounds.csv").open("a") as file:
        file.write("1")  # a row that was cut short, and looks like an earlier one
    assert (tmp_path / "client_state").exists() == (first == "disk")

    resumable.use_store(second, monkeypatch.setattr)
    seen = []
    summary = job(tmp_path, ROUNDS).execute(seen.append)
    assert [row["round"] for row in seen] == [6, 7, 8, 9, 10]
    resumable.assert_same_run(tmp_path, whole)
    assert results(summary) == results(RunFolder(whole).summary)


def test_a_run_that_died_before_any_checkpoint_starts_again(whole, tmp_path):
    abandon(job(tmp_path, ROUNDS), 3)
    job(tmp_path, ROUNDS).execute()
    resumable.assert_same_run(tmp_path, whole)


def test_more_rounds_extend_a_run_and_the_same_rounds_change_nothing(whole, tmp_path):
    job(tmp_path / "a", 4).execute()
    (tmp_path / "a").rename(moved := tmp_path / "b")
    extension = job(moved, ROUNDS)
    summary = extension.execute(lambda row: assert_absent(moved / "summary.json"))
    resumable.assert_same_run(moved, whole)
    assert RunFolder(moved).settings["rounds"] == ROUNDS

    before = contents(moved)
    assert job(moved, ROUNDS).execute(pytest.fail) == summary
    with pytest.raises(fs.UsageError, match="completed 10 rounds"):
        job(moved, 9)
    assert contents(moved) == before
    shutil.rmtree(moved / "checkpoints")
    assert job(moved, ROUNDS).execute() == summary
    with pytest.raises(fs.UsageError, match="no checkpoint"):
        job(moved, 11)


def assert_absent(path):
    assert not path.exists()


def test_a_run_of_no_rounds_can_be_extended(whole, tmp_path):
    job(tmp_path, 0).execute()
    job(tmp_path, ROUNDS).execute()
    resumable.assert_same_params(tmp_path, whole)
    assert RunFolder(tmp_path).rounds()["round"].to_pylist() == list(range(ROUNDS + 1))


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit), (signal.SIGINT, KeyboardInterrupt)],
)
def test_a_signal_ends_the_round_saves_and_exits(number, raised, whole, tmp_path):
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)  # a shell's background jobs ignore Ctrl-C
    try:
        with pytest.raises(raised):
            job(tmp_path, ROUNDS).execute(lambda r: r["round"] == 3 and signal.raise_signal(number))
        assert signal.getsignal(number) == usual
    finally:
        signal.signal(number, before)
    assert (RunFolder(tmp_path).status, checkpoints(tmp_path)) == ("stopped", [3])
    job(tmp_path, ROUNDS).execute()
    resumable.assert_same_run(tmp_path, whole)


def test_an_exception_from_the_callback_saves_its_round(tmp_path):
    def stop(row):
        raise Interruption

    with pytest.raises(Interruption):
        job(tmp_path, ROUNDS).execute(stop)
    assert (len(RunFolder(tmp_path).rounds()), checkpoints(tmp_path)) == (1, [1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client_lr": 0.5}, r"client_lr was [\d.]+ and is now 0.5"),
        ({"seed": 1, "weight_decay": 0.1}, "seed was 0 and is now 1; weight_decay was not set"),
        ({"hparams": "option=1"}, "option in hparams was not set and is now 1"),
        ({"dataset": "femnist", "data": "nowhere"}, 'dataset was "custom" and is now "femnist"'),
        ({"clients_per_round": 4}, "clients_per_round was 3 and is now 4"),
        ({"data": support.federation(sizes=(2, 3, 4))}, "other data: the fingerprint"),
    ],
)
def test_another_run_is_refused_and_the_folder_is_untouched(settings, message, whole):
    before, same = contents(whole), resumable.SETTINGS | {"data": support.federation()}
    with pytest.raises(fs.UsageError, match=message):
        fs.train(**same | settings, out=whole, rounds=20)
    assert contents(whole) == before


def test_a_live_writer_is_refused(tmp_path):
    with job(tmp_path, ROUNDS):
        before = contents(tmp_path)
        with pytest.raises(fs.UsageError, match="Another run is writing"):
            job(tmp_path, ROUNDS).execute()
        assert contents(tmp_path) == before


def test_runs_without_a_folder_get_one_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(saving.time, "strftime", lambda _: "now")
    with job(None, 1) as first, job(None, 1) as second:
        assert (first.folder.name, second.folder.name) == ("custom-now", "custom-now-2")


def test_settings_are_compared_by_meaning_across_releases(whole):
    def check(recorded, **asked):
        earlier = RunFolder(whole)
        earlier.config["settings"] = recorded(dict(earlier.settings))
        config = RunConfig.from_settings(resumable.SETTINGS | {"server_lr": 1.0} | asked)
        resuming.check_settings(earlier, config.settings())

    def older(settings):
        return {name: value for name, value in settings.items() if name != "finetune_steps"}

    check(older, checkpoint_every=3, data="moved.csv", distributed=True)
    with pytest.raises(fs.UsageError, match="finetune_steps was 0 and is now 2"):
        check(older, finetune_steps=2)
    with pytest.raises(fs.UsageError, match="from_a_later_release was 3"):
        check(lambda settings: settings | {"from_a_later_release": 3})
    check(lambda settings: settings | {"hparams": "a=1,2,b=3"}, hparams={"b": 3, "a": (1, 2)})


@pytest.mark.usefixtures("one_and_four_devices")
@pytest.mark.slow
def test_privacy_and_simulated_time_carry_over_and_a_spent_budget_is_not_extended(tmp_path):
    settings = {"data": support.federation(), "out": tmp_path, "report": False, "fleet": "equal"}
    settings |= {"dp_clip": 1.0, "dp_epsilon": 8.0, "clients_per_round": 7}

    def stop(row):
        if row["round"] == 2:
            raise Interruption

    with pytest.raises(Interruption):
        fs.train(**settings, rounds=4, callback=stop)
    with pytest.raises(fs.UsageError, match=r"dp_noise in hparams was .* must stay 4"):
        fs.train(**settings, rounds=6)
    summary, rows = fs.train(**settings, rounds=4), RunFolder(tmp_path).rounds().to_pydict()
    assert summary["simulated_seconds"] == pytest.approx(sum(rows["simulated_seconds"]))
    assert rows["epsilon"][1] < rows["epsilon"][3] == summary["epsilon"] <= 8
    assert summary["dp_delta"] == 1e-5


def test_divergence_is_raised_again_and_another_schedule_is_refused(tmp_path):
    def run(early):
        training = replace(
            resumable.simulation().training, client_lr=lambda r: (early, 3e38)[r > 1]
        )
        base = resumable.simulation()
        return job(tmp_path, ROUNDS, base.variant(base.algorithm, training, 0)).execute()

    with pytest.raises(fs.DivergedError, match="round 3"):
        run(0.1)
    before = contents(tmp_path)
    with pytest.raises(fs.DivergedError, match="round 3"):
        run(0.1)
    with pytest.raises(
        fs.UsageError, match=r"in round 2 client_lr was 0\.1, and would now be 0\.2"
    ):
        run(0.2)
    assert contents(tmp_path) == before


def test_old_checkpoints_and_their_rows_go_and_the_best_stays(tmp_path, monkeypatch):
    resumable.use_store("disk", monkeypatch.setattr)
    settings = {"checkpoint_every": 3, "keep_best": "val_accuracy_p10", "eval_every": 1}
    job(tmp_path, 5, **settings).execute()
    summary = job(tmp_path, ROUNDS, **settings).execute()
    scores = RunFolder(tmp_path).rounds()["val_accuracy_p10"].to_numpy()
    best = int(scores.argmax()) + 1
    assert (summary["best_round"], summary["best_val_accuracy_p10"]) == (best, scores.max())
    assert best < 9
    assert checkpoints(tmp_path) == [best, 9, 10]

    # A client's row is named by the number of its visits, which the plans tell independently.
    cohorts = [resumable.simulation().plan(round).clients for round in range(ROUNDS)]
    visits = [np.bincount(np.concatenate(cohorts[:round])) for round in (best, 9, 10)]
    needed = {f"{client}-{n}.bin" for counts in visits for client, n in enumerate(counts) if n}
    assert {path.name for path in tmp_path.glob("client_state/*/*")} == needed


def test_the_best_loss_is_the_lowest_and_only_validation_scores_may_choose(tmp_path):
    summary = job(tmp_path / "a", 6, keep_best="val_loss").execute()
    logged = RunFolder(tmp_path / "a").rounds()["val_loss"].drop_null().to_numpy()
    assert summary["best_val_loss"] == logged.min() < logged.max()
    with pytest.raises(fs.UsageError, match="Did you mean 'val_accuracy'"):
        job(tmp_path / "b", 6, keep_best="test_accuracy")


def test_checkpoints_follow_the_clock_unless_told_otherwise(whole, tmp_path, monkeypatch):
    assert checkpoints(whole) == [ROUNDS]
    monkeypatch.setattr(saving, "_SECONDS", 0)
    monkeypatch.setattr(saving, "_TIMES", 0)
    job(tmp_path / "a", 3, keep_checkpoints=5).execute()
    job(tmp_path / "b", 3, keep_checkpoints=5, checkpoint_every=0).execute()
    assert (checkpoints(tmp_path / "a"), checkpoints(tmp_path / "b")) == ([1, 2, 3], [3])


def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(whole, tmp_path):
    job(tmp_path, 4, checkpoint_every=2).execute()
    last = tmp_path / "checkpoints" / "000000004"
    shutil.rmtree(last / "state" / "d")
    before = contents(tmp_path)
    with pytest.raises(fs.UsageError, match=r"000000004.*go back to round 2"):
        job(tmp_path, ROUNDS).execute()
    assert contents(tmp_path) == before
    shutil.rmtree(last)
    job(tmp_path, ROUNDS).execute()
    resumable.assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("name", ["rounds.csv", ".parquet", ".bin", "params.npz", "progress.json"])
def test_a_full_disk_is_one_message_and_the_last_checkpoint_serves(
    name, whole, tmp_path, monkeypatch
):
    resumable.use_store("disk", monkeypatch.setattr)
    sync = saving.files.sync

    def full(path):
        if path.name.endswith(name) and (tmp_path / "checkpoints" / "000000003").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(saving.files, "sync", full)
        with pytest.raises(fs.UsageError, match=r"No space left on device.*last checkpoint"):
            job(tmp_path, ROUNDS, checkpoint_every=3).execute()
    assert checkpoints(tmp_path) == [3]
    job(tmp_path, ROUNDS).execute()
    resumable.assert_same_run(tmp_path, whole)


def test_the_need_for_disk_is_said_and_a_run_that_cannot_fit_is_refused(
    tmp_path, monkeypatch, caplog
):
    resumable.use_store("disk", monkeypatch.setattr)
    three_rows = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=3 * 21 * 4))
    monkeypatch.setattr(disk_space, "shutil", three_rows)
    with pytest.raises(fs.UsageError, match=r"would fill the disk .* by round 2"):
        job(tmp_path / "run", ROUNDS).execute()
    assert not (tmp_path / "run").exists()
    job(tmp_path / "run", 1).execute()
    assert "This run may need" in caplog.text


def test_the_recorded_chunk_size_is_reused(tmp_path):
    settings = {"dataset": "custom", "clients_per_round": 40, "rounds": 0, "report": False}
    settings |= {"out": tmp_path, "data": support.federation(sizes=(4,) * 40)}
    assert make_run(RunConfig.from_settings(settings)).simulation.chunk_size != 3
    fs.train(**settings, chunk_size=3)
    assert make_run(RunConfig.from_settings(settings | {"rounds": 5})).simulation.chunk_size == 3


def test_a_fixed_sample_of_clients_is_scored_whatever_the_seed(tmp_path):
    base, scored = resumable.simulation(), []
    for seed in (0, 1):
        variant = base.variant(base.algorithm, base.training, seed)
        summary = job(tmp_path / str(seed), 4, variant, eval_clients=3, seed=seed).execute()
        for round in (2, 4):
            rows = RunFolder(tmp_path / str(seed)).clients(phase="test", rounds=[round]).to_pydict()
            scored.append(rows["client"])
        mean = np.average(rows["accuracy"], weights=rows["num_examples"])
        assert summary["test_accuracy"] == pytest.approx(mean)
    assert len(scored[0]) == 3
    assert scored == [scored[0]] * 4


def test_tensorboard_has_each_round_once_after_a_resume(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    abandon(job(tmp_path, ROUNDS, checkpoint_every=5, tensorboard=True), 8)
    job(tmp_path, ROUNDS, tensorboard=True).execute()
    (path,) = (tmp_path / "tensorboard").iterdir()
    records, logged = path.read_bytes(), []
    while records:  # a length and its checksum, then the event and its checksum
        (length,) = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        logged += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "val_loss"]
    rows = RunFolder(tmp_path).rounds(["round", "val_loss"]).drop_null().to_pylist()
    assert logged == [(row["round"], np.float32(row["val_loss"])) for row in rows]
    assert len(logged) == 5


def test_a_finished_run_writes_its_own_report(tmp_path, monkeypatch):
    monkeypatch.setattr("fedjax_sim.runs.run.write_report", saving.write_report)
    job(tmp_path, 2, report=True).execute()
    assert "Test accuracy" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_report_that_fails_loses_nothing_and_is_written_when_asked_again(
    tmp_path, monkeypatch, caplog
):
    def fail(self, path):
        raise RuntimeError("no fonts")

    monkeypatch.setattr("fedjax_sim.runs.run.write_report", saving.write_report)
    monkeypatch.setattr(fs.Report, "write", fail)
    summary = job(tmp_path, 2, report=True).execute()
    assert "no fonts" in caplog.text
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    monkeypatch.setattr(fs.Report, "write", lambda self, path: path.write_text("the page"))
    assert job(tmp_path, 2, report=True).execute() == summary
    assert (tmp_path / "report.html").exists()
    job(tmp_path, 3).execute()
    assert not (tmp_path / "report.html").exists()  # it would show the shorter run
