import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedjax_sim.cli.main import execute
from fedjax_sim.cli.standby import report_process
from fedjax_sim.report.report import Report

SMALL = ["--num_clients=12", "--rounds=2"]


def test_a_flagfile_runs_a_users_model_and_prints_scores_costs_and_the_folder(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_model.py").write_text(
        "from flax import nnx\n"
        "def build(spec, rngs): return nnx.Linear(60, spec.num_outputs, use_bias=False, rngs=rngs)"
    )
    flags = [*SMALL, "--model=my_model:build", "--algorithm=fedprox", "--hparams=mu=0.5"]
    (tmp_path / "flags").write_text("\n".join(flags))
    assert execute(["train", "--flagfile=flags"]) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    summary, printed = json.loads((folder / "summary.json").read_text()), capsys.readouterr().out
    assert summary["num_params"] == 300
    assert json.loads((folder / "config.json").read_text())["resolved"]["hparams"] == {"mu": 0.5}
    for text in (f"{summary['test_accuracy_p10']:.4f}", "FLOPs", "24,000 up", folder.name):
        assert text in printed


def test_a_log_gets_one_line_for_each_evaluation(tmp_path, capsys):
    assert execute(["train", *SMALL, "--rounds=4", "--eval_every=2", f"--out={tmp_path}"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("Round")] == ["2/4", "4/4"]


@pytest.mark.slow
def test_the_second_process_writes_the_page_that_this_one_would(tmp_path, monkeypatch):
    monkeypatch.setattr("fedjax_sim.cli.standby.report_process", report_process)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    folder = tmp_path / "run"
    assert execute(["train", *SMALL, f"--out={folder}"]) == 0
    own = Report(folder).write(tmp_path / "own.html")
    assert (folder / "report.html").read_bytes() == own.read_bytes()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--rounds=ten", "rounds=ten"),
        ("--rounds=-1", "rounds must be"),
        ("--roundz=3", "Did you mean: rounds"),
        ("--client_lr=nan", "client_lr must be"),
        ("--client_lr=0", "client_lr must be"),
        ("--dataset=femnst", "Did you mean 'femnist'"),
        ("--algorithm=fedavgg", "Did you mean 'fedavg"),
        ("--hparams=mu=1", "no hyperparameter 'mu'"),
        ("--hparams=mu", "should read like"),
        ("--personal=tail", "matches none of: head/"),
        ("--personal=(", "not a regular expression"),
        ("--clients_per_round=13", "only 12 clients"),
        ("--flagfile=nowhere", "nowhere"),
        ("stray", "Unexpected argument 'stray'"),
    ],
)
def test_a_wrong_flag_gets_one_message_and_writes_nothing(flag, message, tmp_path, capsys):
    assert execute(["train", *SMALL, flag, f"--out={tmp_path / 'run'}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_a_missing_path_and_a_label_out_of_range_are_named(tmp_path, capsys):
    path, out = tmp_path / "shard.npz", f"--out={tmp_path / 'run'}"
    assert execute(["train", "--dataset=femnist", f"--data={path}", out]) == 2
    assert str(path) in capsys.readouterr().err
    np.savez(path, client=["w1"] * 4, x=np.zeros((4, 28, 28), "uint8"), y=[0, 62, 1, 2])
    assert execute(["train", "--dataset=femnist", f"--data={path}", out]) == 2
    message = capsys.readouterr().err
    assert "w1" in message and "62" in message


def test_a_folder_of_other_files_is_left_untouched(tmp_path, capsys):
    (tmp_path / "thesis.tex").write_text("mine")
    assert execute(["train", *SMALL, f"--out={tmp_path}"]) == 2
    assert str(tmp_path) in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_divergence_exits_with_one_and_names_the_round(tmp_path, capsys):
    assert execute(["train", *SMALL, "--client_lr=3e38", f"--out={tmp_path}"]) == 1
    assert "diverged in round 1" in capsys.readouterr().err


def test_help_says_how_to_turn_off_what_is_on(capsys):
    assert execute(["train", "--help"]) == 0
    named = re.findall(r"--no(\w+)\s+turns\s+it\s+off", capsys.readouterr().out)
    assert named == ["report", "deterministic", "cache"]


def test_help_lists_the_flags_without_starting_jax():
    command = [sys.executable, "-X", "importtime", "-m", "fedjax_sim", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--clients_per_round" in result.stdout
    assert "jax" not in [line.split("|")[-1].strip() for line in result.stderr.splitlines()]
