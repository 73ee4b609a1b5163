import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedjax_sim.cli.leaf import parse
from fedjax_sim.cli.main import execute
from fedjax_sim.records.leaf_metrics import LeafFiles
from fedjax_sim.runs.leaf import preprocess
from fedjax_sim.runs.leaf.config import LeafConfig
from tests.support import assert_close, gradient, matrix

SIZES = {"0": 12, "1": 5, "2": 30, "10": 8, "11": 20, "007": 6}
MAIN = "-dataset synthetic -model log_reg"


def leaf(line):
    return execute(["leaf", *line.split()])


def write_shard(path, users, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"users": list(users), "num_samples": [999] * len(users), "user_data": users}
    path.write_text(json.dumps(content | more))


def users_in(folder):
    shards = (json.loads(file.read_text()) for file in sorted(Path(folder).iterdir()))
    return {user: own for shard in shards for user, own in shard["user_data"].items()}


def rows(name):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


def files():
    return {path: path.read_bytes() for path in Path("..").rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The data folder of a LEAF checkout, whose folder `models` is the current one."""
    rng = np.random.default_rng(0)
    inputs = {user: rng.normal(size=(size, 4)) for user, size in SIZES.items()}
    users = [(u, {"x": x.tolist(), "y": x[:, :3].argmax(1).tolist()}) for u, x in inputs.items()]
    folder = tmp_path / "data/synthetic/data"
    write_shard(folder / "all_data/all_data_0.json", dict(users[:3]))
    write_shard(folder / "all_data/all_data_1.json", dict(users[3:]))
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path / "models")
    return folder


def test_preprocess_and_main_as_leafs_readme_has_them(folder, monkeypatch, capsys):
    with monkeypatch.context() as inside:
        inside.chdir(folder.parent)
        assert leaf("-s niid --sf 1.0 -k 6 -t sample --tf 0.6 --spltseed 5") == 0
    assert (folder / "test/all_data_1_niid_0_keep_6_test_6.json").exists()
    assert (folder.parent / "meta/split_seed.txt").read_text().splitlines()[1] == "5"
    train, test = users_in(folder / "train"), users_in(folder / "test")
    kept = sorted(set(SIZES) - {"1"})
    assert {u: len(own["y"]) for u, own in train.items()} == {u: SIZES[u] * 6 // 10 for u in kept}

    assert leaf(f"{MAIN} --num-rounds 3 --eval-every 2 --batch-size 4 --num_epochs 2 -lr 0.1") == 0
    stat, costs = rows("metrics/metrics_stat.csv"), rows("metrics/metrics_sys.csv")
    shared = "client_id,round_number,hierarchy,num_samples,set"
    assert ",".join(stat[0]) == f"{shared},accuracy,loss"
    assert ",".join(costs[0]) == f"{shared},bytes_written,bytes_read,local_computations"
    assert sorted((row["round_number"], row["set"], row["client_id"]) for row in stat) == [
        (round, split, user) for round in "023" for split in ("test", "train") for user in kept
    ]
    assert all(int(row["num_samples"]) == SIZES[row["client_id"]] for row in stat + costs)
    assert [(int(row["round_number"]), row["client_id"]) for row in costs] == [
        (round + 1, user)
        for round in range(3)
        for user in np.random.RandomState(round).choice(kept, 2, replace=False)
    ]
    assert {(row["bytes_written"], row["bytes_read"]) for row in costs} == {("60", "60")}
    for row in costs:  # two epochs of at least two products with the 12 weights
        assert int(row["local_computations"]) >= 2 * len(train[row["client_id"]]["y"]) * 48

    w, right = matrix(np.load("checkpoints/synthetic/log_reg.npz")), []
    for row in stat[-len(kept) :]:
        own = test[row["client_id"]]
        right.append((own["x"] @ w[:-1] + w[-1]).argmax(axis=1) == own["y"])
        assert float(row["accuracy"]) == pytest.approx(right[-1].mean())
    last = [line for line in capsys.readouterr().out.splitlines() if "test_accuracy" in line][-1]
    low, middle, high = np.percentile([one.mean() for one in right], (10, 50, 90))
    assert last == (
        f"test_accuracy: {np.concatenate(right).mean():g}, 10th percentile: {low:g}, "
        f"50th percentile: {middle:g}, 90th percentile {high:g}"
    )


def test_minibatch_takes_one_step_and_weights_clients_by_what_they_drew(folder):
    # Each client's examples are all alike, so it does not matter which are drawn.
    x, sizes, drawn = np.eye(3), (3, 5, 9), np.array([1, 2, 4])
    users = {f"u{i}": {"x": [x[i].tolist()] * n, "y": [i] * n} for i, n in enumerate(sizes)}
    for split in ("train", "val", "test"):
        write_shard(folder / split / "data.json", users)
    model = "-dataset synthetic -model fedjax_sim.models.dense:LogReg --use-val-set"
    saved = "checkpoints/synthetic/fedjax_sim.models.dense.LogReg.npz"
    assert leaf(f"{model} --num-rounds 0") == 0
    assert leaf(f"{model} --num-rounds 1 --minibatch 0.5 --clients-per-round 99 -lr 0.5") == 0
    start, end = matrix(np.load(f"{saved}.1")), matrix(np.load(saved))
    gradients = [gradient(start, x[[i]], [i]) for i in range(3)]
    assert_close(start - end, 0.5 * np.average(gradients, axis=0, weights=drawn))
    assert {row["set"] for row in rows("metrics/metrics_stat.csv")} == {"train", "val"}
    assert len(rows("metrics/metrics_stat.csv.1")) == 6


@pytest.mark.parametrize(
    ("line", "recipe"),
    [
        ("-s iid --sf 0.8 --iu 0.7 -t", {"sampling": "iid", "iid_user_fraction": 0.7}),
        ("--sf 0.8 -t user -tf 0.5", {"sampling": "niid", "train_fraction": 0.5}),
    ],
)
def test_written_folders_hold_what_the_same_flags_give_in_memory(folder, line, recipe):
    split_by = "user" if "user" in line else "sample"
    recipe = preprocess.Recipe(sample_fraction=0.8, split_by=split_by, **recipe)
    data = preprocess.read("synthetic", None, recipe, None)
    assert leaf(f"--name synthetic {line}") == 0
    for name, split in data.splits.items():
        written = users_in(folder / name)
        assert list(written) == data.client_ids[split.sizes > 0].tolist()
        for key in "xy":
            values = np.concatenate([own[key] for own in written.values()])
            np.testing.assert_array_equal(values.astype(np.float32), split.fields[key])


def test_stages_can_be_run_one_at_a_time(folder):
    assert leaf("-dataset synthetic -k") == 0
    assert set(users_in(folder / "rem_user_data")) == {"0", "2", "11"}
    assert leaf("-dataset synthetic -t sample") == 0
    assert set(users_in(folder / "test")) == {"0", "2", "11"}
    assert (folder / "test/all_data_0_keep_10_test_9.json").exists()


def test_tweets_and_hierarchies_are_copied_as_they_are(folder):
    tweets = [[str(i), "Mon", "NO_QUERY", "u", f"Caf\xe9 #{i}!", "training"] for i in range(4)]
    source = folder.parents[1] / "sent140/data"
    users = {"u": {"x": tweets, "y": [0, 1, 0, 1]}}
    write_shard(source / "all_data/all_data.json", users, hierarchies=["east"])
    assert leaf("-dataset sent140 -t sample --tf 0.5 --nochecksum") == 0
    halves = [users_in(source / name)["u"]["x"] for name in ("train", "test")]
    assert sorted(halves[0] + halves[1]) == tweets
    written = json.loads((source / "test/all_data_test_5.json").read_text())
    assert (written["hierarchies"], written["num_samples"]) == (["east"], [2])
    assert not (source.parent / "meta/dir-checksum.md5").exists()


def test_verify_fails_on_a_changed_file(folder, capsys):
    assert leaf("-dataset synthetic -t sample") == 0
    listing, shard = folder.parent / "meta/dir-checksum.md5", folder / "all_data/all_data_0.json"
    digest = hashlib.md5(shard.read_bytes()).hexdigest()
    assert f"{digest}  data/all_data/all_data_0.json\n" in listing.read_text()
    assert leaf(f"-dataset synthetic --verify {listing}") == 0
    shard.write_text(shard.read_text() + " ")
    assert leaf(f"-dataset synthetic --verify {listing}") == 2
    assert "all_data/all_data_0.json" in capsys.readouterr().err


def test_preprocess_never_replaces_an_earlier_split(folder, capsys):
    assert leaf("-dataset synthetic -t sample") == 0
    shutil.rmtree(folder / "train")
    before = files()
    assert leaf("-dataset synthetic -t user --spltseed 9") == 2
    assert "test exists already" in capsys.readouterr().err
    assert files() == before and not (folder / "train").exists()


@pytest.mark.parametrize("stage", ["sampled_data", "rem_user_data"])
def test_a_stage_that_leaf_wrote_is_not_run_again_and_keeps_its_seed(folder, stage, capsys):
    shutil.copytree(folder / "all_data", folder / stage)
    (folder.parent / "meta").mkdir()
    (folder.parent / "meta/sampling_seed.txt").write_text("# from the clock\n1549786595\n")
    before = files()
    assert leaf("-dataset synthetic -s niid --sf 1.0 -k 0 -t sample") == 2
    assert f"{stage} exists already" in capsys.readouterr().err
    assert files() == before
    assert leaf("-dataset synthetic -t sample") == 0
    assert f"from ../data/synthetic/data/{stage} to" in capsys.readouterr().out


@pytest.mark.parametrize("start", ["", "models", "data", "data/synthetic", "data/synthetic/data"])
def test_the_folder_is_found_from_anywhere_in_a_checkout(folder, tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path / start)
    assert preprocess.find_folder("synthetic", None).resolve() == folder.resolve()
    assert preprocess.find_folder("femnist", None) is None


def test_a_given_folder_is_never_passed_over_for_its_neighbour(folder, tmp_path):
    assert preprocess.find_folder("synthetic", tmp_path) == folder
    assert preprocess.find_folder("synthetic", tmp_path / "models") is None


def test_a_checkout_never_stands_in_with_another_of_its_data_sets(folder, tmp_path, capsys):
    images = {"f0": {"x": [[1.0] * 784] * 4, "y": [0, 1, 0, 1]}}
    write_shard(tmp_path / "leaf/data/femnist/data/all_data/a.json", images)
    (tmp_path / "leaf/data/synthetic").mkdir()
    assert leaf(f"{MAIN} --data ../leaf --num-rounds 0") == 2
    assert "Found no data at ../leaf/data/synthetic" in capsys.readouterr().err


def test_a_source_that_is_no_leaf_folder_is_split_by_default_or_by_t(folder, capsys):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez("own.npz", client=["007", "=a"] * 20, x=x, y=x.argmax(axis=1))
    by_t = preprocess.read("synthetic", Path("own.npz"), preprocess.Recipe(split_by="sample"), None)
    assert {name: len(split) for name, split in by_t.splits.items()} == {"train": 36, "test": 4}
    assert leaf(f"{MAIN} --data own.npz --num-rounds 0") == 0
    found = {(row["client_id"], row["num_samples"]) for row in rows("metrics/metrics_stat.csv")}
    assert found == {("007", "16"), ("'=a", "16")}
    assert "24 train, 8 val, 8 test" in capsys.readouterr().err


def test_reddit_is_fetched_without_the_flags_that_it_refuses(folder, tmp_path, monkeypatch):
    label = {"subreddit": "s", "target_tokens": [["hi", "<EOS>"]]}
    for split in ("train", "val", "test"):
        users = {"1": {"x": [[["<BOS>", "hi"]]], "y": [label]}}
        write_shard(tmp_path / f"fetched/{split}/a.json", users)
    monkeypatch.setattr(
        "fedjax_sim.data.download.fetch", lambda name, source: (tmp_path / "fetched", ())
    )
    monkeypatch.setenv("FEDJAX_SIM_CACHE", str(tmp_path / "cache"))
    data = preprocess.read("reddit", None, preprocess.Recipe(), None)
    assert [len(split) for split in data.splits.values()] == [1, 1, 1]


def test_femnist_keeps_leafs_white_background(folder):
    for split in ("train", "test"):
        image = {"x": [[1.0] * 783 + [0.0]], "y": [61]}
        write_shard(folder.parents[1] / f"femnist/data/{split}/a.json", {"f0": image})
    data = preprocess.read("femnist", None, preprocess.Recipe(), None)
    pixels = data.splits["train"].fields["x"].ravel() * data.scaling.scale + data.scaling.shift
    assert pixels[[0, -1]] == pytest.approx([1, 0])


def test_both_meanings_of_t_and_the_presets(tmp_path):
    line = "-dataset celeba -model cnn -t user -t small --num_rounds -1 -lr -1"
    given = parse(line.split())
    assert given.pop("split_by") == "user"
    config = LeafConfig(**given)
    assert (config.schedule, config.training.client_lr) == ((30, 10), 0.1)
    config = LeafConfig(dataset="reddit", model="stacked_lstm")
    assert (config.schedule, config.training.clip_norm) == ((20, 1), 5)
    (tmp_path / "flags").write_text("--num-rounds=7\n")
    assert parse([f"--flagfile={tmp_path / 'flags'}"]) == {"num_rounds": 7}


def test_names_stay_text_in_a_spreadsheet_and_unknown_flops_are_empty(tmp_path):
    ids, groups = np.array(["=1+1", "-5", 'a,"b']), np.array(["@x", "play", "a\r=1"])
    written = LeafFiles(tmp_path, "m", tmp_path / "m.npz", ids, groups, np.ones(3, int))
    table = dict.fromkeys(("client", "bytes_up", "bytes_down"), np.arange(3))
    written.add_costs(1, table | {"flops": np.array([np.nan, 2e10, 0])})
    found = [(r["client_id"], r["hierarchy"], r["local_computations"]) for r in rows(written.sys)]
    assert found == [("'=1+1", "'@x", ""), ("-5", "play", "20000000000"), ('a,"b', r"a\r=1", "0")]


def test_two_runs_side_by_side_keep_both_models(tmp_path):
    one = np.ones(1, int)
    runs = [
        LeafFiles(tmp_path, name, tmp_path / "m.npz", one.astype(str), None, one) for name in "ab"
    ]
    for number, run in enumerate(runs):
        run.write_model({"w": np.array(number)})
    assert [np.load(tmp_path / name)["w"] for name in ("m.npz.1", "m.npz")] == [0, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-model log_reg", "Give -dataset"),
        ("-dataset mnist -model cnn", "invalid choice: 'mnist'"),
        ("-dataset synthetic -model cnn", "Choose from: log_reg"),
        ("-dataset synthetic", "Give -model to train"),
        ("-dataset synthetic -t sample --num-rounds 3", "Training needs -model"),
        ("-dataset synthetic -t sample --tf 1.5", "--tf must be"),
        ("-dataset synthetic -k 1000", "leave no user"),
        ("-dataset synthetic -s non-iid", "invalid choice"),
        ("-dataset synthetic --verify absent.md5", "Cannot read absent.md5"),
        ("-dataset reddit -t sample", "does not apply to reddit"),
        ("-dataset femnist -model cnn", "Found no data/femnist/data"),
        (MAIN, "no train and test files yet"),
        (f"{MAIN} -k 5", "add -t sample"),
        (f"{MAIN} --data absent", "no file or folder absent"),
        (f"{MAIN} --flagfile=absent", "absent"),
        (f"{MAIN} --rounds 5", "Unrecognized arguments: --rounds"),
        (f"{MAIN} --eval-every 0", "--eval-every must be"),
        (f"{MAIN} -lr nan", "-lr must be"),
        (f"{MAIN} --minibatch 0.1 --num-epochs 2", "not both"),
        (f"{MAIN} -t sample --use-val-set", "no val examples"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(folder, line, message, capsys):
    before = files()
    assert leaf(line) == 2
    assert message in capsys.readouterr().err
    assert files() == before
