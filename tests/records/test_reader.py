"""Reading run folders and LEAF's metrics files."""

import json

import pytest

from fedjax_sim import UsageError
from fedjax_sim.records.leaf_reader import LeafMetrics, stat_files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.scores import higher_is_better, parse_score
from tests.report.folders import LEAF_STAT, LEAF_SYS, write_leaf, write_run

ROUNDS = "round,flops,test_accuracy\n1,1500,\n2,2.5e12,0.25\n"
EXPECTED = {"round": [1, 2], "flops": [1500, 2.5e12], "test_accuracy": [None, 0.25]}


def with_rounds(tmp_path, text, status="finished"):
    folder = write_run(tmp_path / "run", test=[0.5], status=status)
    (folder / "rounds.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return RunFolder(folder)


def test_clients_are_filtered_by_column_phase_and_round(tmp_path):
    run = RunFolder(write_run(tmp_path / "run"))
    (run.folder / "clients" / ".draft-rounds-2.parquet").write_bytes(b"half")
    first = min(run.folder.glob("clients/rounds-*"))
    first.with_stem(f"{first.stem} copy").write_bytes(first.read_bytes())
    table = run.clients(["client", "flops", "never"], phase="training", rounds=[2])
    assert table.to_pydict() == {"client": ["c", "d"], "flops": [300, 1400], "never": [None] * 2}
    assert len(run.clients()) == len(run.clients(["never"])) == 6 * 2 + 3 * 4
    assert run.rounds(["train_loss"]).to_pydict() == {"train_loss": [1 / n for n in range(1, 7)]}


def test_a_run_that_has_written_no_rows_yet_reads(tmp_path):
    run = RunFolder(write_run(tmp_path / "run", test=[], status=None))
    assert (run.status, run.summary, len(run.rounds())) == ("unfinished", {}, 0)
    assert run.clients(["client"]).to_pydict() == {"client": []}


@pytest.mark.parametrize("tail", ["3", "3,15", "3,1500,0.2", "3,1500,1e"])
@pytest.mark.parametrize("status", [None, "stopped"])
def test_a_torn_last_line_is_left_out(tmp_path, tail, status):
    assert with_rounds(tmp_path, ROUNDS + tail, status).rounds().to_pydict() == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffround,flops,test_accuracy\r\n1,1500,\r\n2,2.5E+12,0.25\r\n,,\r\n",
        "round;flops;test_accuracy;\n1;1500;;\n2;2,5E+12;0,25;\n",
        'My run\n\nround\tflops\ttest_accuracy\n2\t"2.5e12"\t0.25\n1.0\t 1500 \t\n',
        ROUNDS.rstrip(),
        "round;flops;test_accuracy;Remarks\n1;1500;;slow, again\n2;2.5e12;0.25;\n",
    ],
)
@pytest.mark.parametrize("status", ["finished", "stopped"])
def test_rounds_read_as_a_spreadsheet_saves_them(tmp_path, text, status):
    assert with_rounds(tmp_path, text, status).rounds().to_pydict() == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROUNDS.replace("1500", '"1,500"'), "row 1 of the table: flops is '1,500'"),
        ("round;flops;loss\n1;1.500;0,25\n", "flops is '1.500'"),
        (ROUNDS + "Total,1,1\n", "round is 'Total'"),
        (ROUNDS + ",1,1\n", "round is ''"),
        (ROUNDS + "2,1,1\n", "more than one row for a round"),
        ("a,b\n1,2\n", "no header"),
        (ROUNDS.encode("utf-16"), "not UTF-8"),
    ],
)
def test_rounds_that_could_be_misread_are_refused(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        with_rounds(tmp_path, text).rounds()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "has no config.json"),
        ("{", "not valid JSON"),
        ('{"model": "bert"}', "is not a run's"),
        (json.dumps({"format_version": 3}), "format version 3.*reads up to 2. Upgrade"),
    ],
)
def test_what_is_no_run_folder_is_refused(tmp_path, config, cause):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UsageError, match=cause):
        RunFolder(tmp_path)


def test_a_declared_direction_beats_the_name(tmp_path):
    declared = {"higher_is_better": {"regret": False, "margin_gap": True}, "test_sets": ["rural"]}
    run = RunFolder(write_run(tmp_path / "run", resolved=declared))
    assert not run.higher_is_better("finetuned_val_regret_weighted_p90")
    assert not run.higher_is_better("rural_test_regret")
    assert run.higher_is_better("test_margin_gap") and not higher_is_better("test_margin_gap")
    assert not any(map(higher_is_better, ["train_loss", "flops", "global_test_forgetting"]))


@pytest.mark.parametrize("version", [1, 2])
def test_both_versions_of_the_config_read(tmp_path, version):
    (tmp_path / "config.json").write_text(
        f'{{"format_version": {version}, "settings": {{"rounds": 5}}, "resolved": {{}}}}'
    )
    settings = RunFolder(tmp_path).settings
    assert settings.pop("rounds") == 5
    assert bool(settings) == (version == 1)  # the defaults that have changed since


@pytest.mark.parametrize(
    ("key", "parts"),
    [
        ("rural_test_loss", ("rural_test", "loss", None)),
        ("test_2024_test_loss", ("test_2024_test", "loss", None)),
        ("val_test_loss", ("val_test", "loss", None)),
        ("val_test_score_p10", ("val", "test_score", "p10")),
        ("rural_test_delay_p90", ("rural_test", "delay_p90", None)),
        ("test_delay_p90_weighted_p50", ("test", "delay_p90", "weighted_p50")),
        ("rural_test_forgetting", ("rural_test", "forgetting", None)),
        ("urban_test_loss", (None, "urban_test_loss", None)),
    ],
)
def test_keys_are_split_by_the_declared_metrics_and_test_sets(key, parts):
    metrics, test_sets = ["loss", "delay_p90", "test_score"], ["rural", "test_2024", "val"]
    assert parse_score(key, metrics, test_sets) == parts


def test_leaf_scores_are_weighted_as_leaf_does_and_sets_are_kept_apart(tmp_path):
    leaf = LeafMetrics(write_leaf(tmp_path))
    rounds = leaf.rounds().to_pydict()
    assert rounds["round"] == [0, 1, 2]
    assert rounds["test_accuracy"] == [pytest.approx(0.15), None, pytest.approx(0.8)]
    assert rounds["test_accuracy_client_mean"][2] == pytest.approx(0.7)
    assert rounds["eval_train_accuracy"] == [None, None, 1]
    assert (rounds["bytes_up"], rounds["flops"]) == ([None, 80, 40], [None, 4000, 1500])
    assert leaf.clients(["client"], phase="test", rounds=[2])[0].to_pylist() == ["007", "f1_14"]
    assert stat_files(tmp_path) == stat_files(tmp_path / "metrics_sys.csv") == [leaf.folder]


def test_spaces_after_the_commas_are_no_part_of_a_name(tmp_path):
    leaf = LeafMetrics(write_leaf(tmp_path, LEAF_STAT.replace(",", ", ")))
    assert leaf.clients(["group"], rounds=[0])[0].to_pylist() == [None, None]


def test_only_the_last_run_in_leafs_growing_sys_file_counts(tmp_path):
    leaf = LeafMetrics(write_leaf(tmp_path, sys=LEAF_SYS.replace("1500", "9") + LEAF_SYS))
    assert leaf.rounds()["flops"].to_pylist() == [None, 4000, 1500]
    assert "holds 2 runs" in leaf.notes[-1]


def test_a_sys_file_may_have_an_empty_last_column_but_no_row_of_totals(tmp_path):
    leaf = LeafMetrics(write_leaf(tmp_path, sys=LEAF_SYS.replace("\n", ",\n")))
    assert leaf.rounds()["flops"].to_pylist() == [None, 4000, 1500]
    with pytest.raises(UsageError, match=r"metrics_sys\.csv has a row of the set ''.* a total"):
        LeafMetrics(write_leaf(tmp_path, sys=LEAF_SYS + "Total,4,,50,,120,150,5500\n"))


def test_an_empty_sys_file_is_pointed_out(tmp_path):
    assert "has no rows" in LeafMetrics(write_leaf(tmp_path, sys="\n")).notes[-1]


def test_our_own_leaf_files_read_back_with_their_names_and_unknown_flops(tmp_path):
    header = "client_id,round_number,hierarchy,num_samples,set,"
    sys = f"{header}bytes_written,bytes_read,local_computations\n{LEAF_SYS.replace('3000', '')}"
    leaf = LeafMetrics(write_leaf(tmp_path, LEAF_STAT.replace("007", "'=1+1"), sys))
    assert leaf.rounds()["flops"].to_pylist() == [None, None, 1500]
    assert leaf.clients(["client"], rounds=[0])[0].to_pylist() == ["=1+1", "f1_14"]


@pytest.mark.parametrize(
    ("stat", "cause"),
    [
        (LEAF_STAT + "007,2,,10,test,0.5,1.5\n", "scores a client twice"),
        (LEAF_STAT.replace("num_samples", "size"), "no column num_samples"),
        (LEAF_STAT.replace(",30,", ",,"), "num_samples is no count"),
        (LEAF_STAT.replace("train", "dev"), "the set 'dev'"),
    ],
)
def test_a_wrong_stat_file_is_refused(tmp_path, stat, cause):
    with pytest.raises(UsageError, match=cause):
        LeafMetrics(write_leaf(tmp_path, stat))
