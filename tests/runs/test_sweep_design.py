from pathlib import Path

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from fedjax_sim.runs.sweep.design import Design, Job
from fedjax_sim.runs.sweep.grids import read_grid


def design(grid=None, arms=None, across=None, seeds=None, **settings):
    return Design(Path("nowhere"), settings, grid, arms, across, seeds)


def folders(*args, **settings):
    return [planned.trial.folder for planned in design(*args, **settings).trials]


@pytest.mark.parametrize(
    ("text", "axes"),
    [
        (" client_lr = 1e-2 , 1 ;; --seed=0;", {"client_lr": (0.01, 1.0), "seed": (0,)}),
        ("augment=none,crop,'crop,flip'", {"augment": (None, "crop", "crop,flip")}),
        ('split="0.8,0.2", 1', {"split": ("0.8,0.2", "1")}),
        (
            "partition=dirichlet:0.1,file:a=b.json",
            {"partition": ("dirichlet:0.1", "file:a=b.json")},
        ),
        ("stratify=true,0;label_column=007", {"stratify": (True, False), "label_column": ("007",)}),
        (
            'moon.mu=1,0.5;form=code;rates="1,2"',
            {"moon.mu": (1, 0.5), "form": ("code",), "rates": ((1, 2),)},
        ),
        ('personal=head[12],"a;b"', {"personal": ("head[12]", "a;b")}),
    ],
)
def test_values_are_typed_as_their_flags_are(text, axes):
    assert repr(read_grid(text)) == repr(axes)


def test_a_grid_from_python_names_the_same_trials_as_its_text():
    grid = {"client_lr": np.array([0.5, 1]), "mu": [1.0], "seed": np.arange(2)}
    text = "client_lr=0.5,1;mu=1;seed=0,1"
    assert folders(grid, algorithm="fedprox") == folders(text, algorithm="fedprox")
    assert len(set(folders(text, algorithm="fedprox"))) == 4


def test_trials_keep_the_folders_of_format_1():
    """A stored sweep resumes only while its trials' settings give the same digests."""
    plain = folders("client_lr=0.1,1;seed=3")
    arm = folders(arms={"FedProx": "mu=0.5,1"}, across="partition=dirichlet:0.1", dataset="mnist")
    assert [folder.name for folder in plain + arm] == [
        "client_lr-0.1_2010bf74c0_seed-3",
        "client_lr-1.0_f40339a7b8_seed-3",
        "FedProx_mu-0.5_0b83b98de3_seed-0",
        "FedProx_mu-1_a3109fd610_seed-0",
    ]


def test_a_grids_hyperparameters_join_the_shared_ones():
    trials = design("mu=1,2", algorithm="moon", hparams="tau=0.2,mu=9").trials
    assert [one.config.hparams for one in trials] == [{"tau": 0.2, "mu": 1}, {"tau": 0.2, "mu": 2}]


def test_only_a_choice_among_rounds_makes_them_part_of_a_trials_name():
    assert folders("seed=0,1", rounds=5) == folders("seed=0,1", rounds=9)
    assert len(set(folders("rounds=5,9,100"))) == 3


def test_arms_override_the_grid_and_run_the_algorithm_that_they_are_named_after():
    arms = {"FedAdam": {}, "slow": {"client_lr": 0.5}, "local": {"algorithm": "scaffold"}}
    found = design("client_lr=1,2", arms, seeds=[7, 8], algorithm="fedsgd").trials
    assert [
        (one.trial.stage, c.algorithm, c.training.client_lr, c.training.server_lr, c.seed)
        for one in found
        for c in [one.config]
    ] == [
        ("tune", "fedadam", 1, 0.01, 7),
        ("tune", "fedadam", 2, 0.01, 7),
        ("final", "fedsgd", 0.5, 1, 7),
        ("final", "fedsgd", 0.5, 1, 8),
        ("tune", "scaffold", 1, 1, 7),
        ("tune", "scaffold", 2, 1, 7),
    ]


def test_a_misspelled_method_does_not_run_fedavg_under_its_name():
    with pytest.raises(fs.UsageError, match=r"'Scafold' would run fedavg\. If you meant scaffold"):
        design(arms={"Scafold": {}})
    assert len(folders(arms={"Scafold": "algorithm=scaffold", "FedAvg2": {}})) == 2


def test_any_arms_name_gives_a_plain_folder_of_its_own():
    found = folders(arms={name: {} for name in ("../up", "..\\up", "日本", "中国", "x" * 300)})
    assert {folder.parent for folder in found} == {Path("nowhere/trials")}
    assert len(set(found)) == 5
    assert all(len(folder.name) < 100 and folder.name[0].isalnum() for folder in found)


def test_objects_of_one_name_get_labels_and_one_object_twice_is_refused():
    one, other = fs.fedprox(mu=1), fs.fedprox(mu=2)
    trials = design({"algorithm": [one, other]}).trials
    labels = [planned.trial.settings["algorithm"] for planned in trials]
    assert labels == ["<fedprox mu=1>", "<fedprox mu=2>"]
    assert [planned.config.algorithm for planned in trials] == [one, other]
    with pytest.raises(fs.UsageError, match="gives algorithm=<fedprox> twice"):
        design({"algorithm": [one, one]})


@pytest.mark.parametrize("count", [1, 3, 10])
def test_jobs_share_out_all_work_once(count):
    shares = [Job(index, count).share(range(7)) for index in range(count)]
    assert [item for share in shares for item in share] == list(range(7))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


HUNDRED = ",".join(map(str, range(1, 101)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs a grid"),
        (["--grid=client_lr"], "should read like"),
        (["--grid=client_lr=0.1,seed=0"], "Put ; between"),
        (["--grid=client_lr=0.1,,1"], "empty value for client_lr"),
        (["--grid=client_lr=0.1,fast"], "client_lr takes numbers, not 'fast'"),
        (["--grid=seed=0.5"], "seed takes whole numbers"),
        (["--grid=client_lr=1,1.0"], "client_lr=1.0 twice"),
        (["--grid=client_lr=none,0.1"], "are the same run"),
        (["--grid=seed=0", "--grid=seed=1"], "gives seed twice"),
        (['--grid=split="0.8,0.2'], "quotes must enclose"),
        (["--grid=split=0.8,0.2"], "one quoted value"),
        (["--grid=client_lr=1,-1"], "(client_lr=-1.0; seed=0): client_lr must be"),
        (["--grid='client_lr=1,nan'"], "client_lr must be a finite"),
        (["--grid=out=a,b"], "cannot set out"),
        ([f"--grid=seed={HUNDRED};client_lr={HUNDRED};batch_size={HUNDRED}"], "1,000,000 trials"),
        (["--arm=mu=1,2"], "has no name"),
        (["--arm=partition=dirichlet:1"], "has no name"),
        (["--arm=a", "--arm=a:mu=1"], "Two arms"),
        (["--arm=a:batch_size=1", "--across=batch_size=1,2"], "batch_size is in across"),
        (["--across=seed=0,1"], "seed is not a condition"),
        (["--arm=a", "--seeds=0,-1"], "seeds must be whole numbers"),
        (["--arm=a", "--job_index=1"], "together"),
        (["--arm=a", "--job_index=2", "--job_count=2"], "counts from 0"),
        (["--grid=clientlr=1,2"], "Did you mean the flag 'client_lr'"),
        (["--arm=fedavg", "--arm=fedprox:mu=1,-1"], "fedprox; mu=-1; seed=0): mu must be"),
        (["--grid=clients_per_round=2,9"], "clients_per_round=9"),
        (["--grid=client_lr=1,2", "--rank_by=acuracy"], "Did you mean 'accuracy'"),
        (["--grid=client_lr=1,2", "--rank_by=epsilon"], "Unknown rank_by"),
        (["--grid=client_lr=1,2", "--seeds=0", "--split=0.8,0.2"], "needs validation data"),
        (["--grid=client_lr=1,2", "--seeds=0", "--rank_by=test_loss"], "by test scores"),
        (["--grid=client_lr=1,2", "--rank_by=val_loss", "--split=0.8,0.2"], "are: test"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, capsys, flags, cause):
    assert execute(["sweep", f"--out={tmp_path / 'out'}", "--num_clients=4", *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_flag_file_that_is_not_text_is_refused(tmp_path, capsys):
    (tmp_path / "flags").write_bytes("--arm=Café".encode("utf-16"))
    assert execute(["sweep", f"--flagfile={tmp_path / 'flags'}"]) == 2
    assert "A flag file cannot be read" in capsys.readouterr().err
