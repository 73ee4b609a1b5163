"""The table with several metrics: its layout, its directions, and which cells are bold."""

import re
import shutil
import subprocess

import pytest
from pytest import approx

from fedjax_sim import Report, UsageError
from fedjax_sim.cli.main import execute
from tests.report.folders import write_run, write_sweep

DECLARED = {"higher_is_better": {"accuracy": True, "regret": False}, "test_sets": ["rural"]}
MARKS = "50% & $x_1$ \\{~^#}"


def latex(folder, *given, **options):
    return Report(*given, **options).write(folder / "table.tex").read_text(encoding="utf-8")


def cells(text):
    """The cells of each row below the header."""
    lines = text.partition(r"\midrule")[2].splitlines()
    return [line.removesuffix(r" \\").split(" & ") for line in lines if line.endswith(r"\\")]


def bold(text):
    """For each row's label, the numbers of its bold columns."""
    return [(row[0], [n for n, cell in enumerate(row) if "mathbf" in cell]) for row in cells(text)]


def test_each_column_has_its_best_in_bold_in_the_metrics_own_direction(tmp_path):
    runs = [
        write_run(
            tmp_path / f"{algorithm}{seed}",
            [accuracy],
            more={"test_regret": regret, "rural_test_regret": rural},
            resolved=DECLARED,
            algorithm=algorithm,
            seed=seed,
        )
        for algorithm, seed, accuracy, regret, rural in (
            ("fedavg", 0, 0.7, 1.0, 9.0),
            ("fedavg", 1, 0.8, 2.0, 9.0),
            ("fedprox", 0, 0.6, 1.25, 0.00002),
        )
    ]
    out = tmp_path / "table.tex"
    flags = ["--metrics=accuracy,loss,regret,rural_test_regret", f"--out={out}"]
    assert execute(["report", *map(str, runs), *flags]) == 0
    text = out.read_text()
    assert r"\begin{tabular}{lrrrrr}" in text
    assert (
        r"Method & Test accuracy (\%) $\uparrow$ & Test loss $\downarrow$ & "
        r"Test regret $\downarrow$ & Regret on rural $\downarrow$ & Seeds \\"
    ) in text
    assert cells(text) == [
        [
            *("fedavg", r"$\mathbf{75.0 \pm 7.1}$", r"$\mathbf{1.250 \pm 0.071}$"),
            *(r"$1.500 \pm 0.707$", r"$9.000 \pm 0.000$", "2"),
        ],
        ["fedprox", "$60.0$", "$1.400$", r"$\mathbf{1.250}$", r"$\mathbf{2\cdot 10^{-5}}$", "1"],
    ]


def test_ties_as_printed_are_all_bold_and_a_series_with_a_diverged_run_is_not(tmp_path):
    given = {
        name: write_run(tmp_path / name, [score])
        for name, score in (("a", 0.7004), ("b", 0.6996), ("c", 0.6994), ("d", 0.9))
    }
    given["d"] = [given["d"], write_run(tmp_path / "e", [0.1], status="diverged")]
    text = latex(tmp_path, given, metrics=["accuracy"])
    assert bold(text) == [("a", [1]), ("b", [1]), ("c", []), ("d", [])]
    assert cells(text)[3] == ["d", "$90.0$", "1, 1 diverged"]


def test_methods_are_compared_within_each_setting(tmp_path):
    scores = {("A", "iid"): 0.9, ("A", "skewed"): 0.4, ("B", "iid"): 0.8, ("B", "skewed"): 0.5}
    given = {name: write_run(tmp_path / "".join(name), [x]) for name, x in scores.items()}
    assert bold(latex(tmp_path, given, metrics="accuracy")) == [
        (r"\multicolumn{3}{l}{\emph{iid}}", []),
        ("A", [1]),
        ("B", []),
        (r"\multicolumn{3}{l}{\emph{skewed}}", []),
        ("A", []),
        ("B", [1]),
    ]
    # One method's settings are compared with one another.
    alone = {name: run for name, run in given.items() if name[0] == "A"}
    assert bold(latex(tmp_path, alone, metrics="accuracy")) == [("A, iid", [1]), ("A, skewed", [])]


def test_a_sweeps_table_has_its_winners(tmp_path):
    trials = [
        ("A", "tune", {"client_lr": 1.0}, [0.1] * 3, [0.99] * 3),
        ("A", "final", {"client_lr": 0.1}, [0.9] * 3, [0.5] * 3),
        ("B", "final", {"client_lr": 0.1}, [0.8] * 3, [0.6] * 3),
        ("C", "final", {}, None, None),
    ]
    text = latex(tmp_path, write_sweep(tmp_path / "sweep", trials), metrics="accuracy,val_loss")
    assert bold(text) == [("A", [2]), ("B", [1]), ("C", [])]
    assert cells(text)[2] == ["C", "--", "--", "0, 1 unfinished"]


def test_all_columns_are_taken_at_the_first_metrics_best_round(tmp_path):
    run = write_run(tmp_path / "a", test=[0.9, 0.5, 0.7], val=[0.3, 0.8, 0.6])
    # Alone, the validation loss would choose round 6, and not round 4.
    text = (run / "rounds.csv").read_text()
    (run / "rounds.csv").write_text(re.sub(r"(?m)^(6,.*?),1\.4\d*,", r"\1,0.1,", text, count=1))

    def means(**options):
        return Report(run, **options).results["mean"].to_pylist()

    assert means(metrics="loss,accuracy", at="best") == approx([1.3, 0.7])
    assert means(metrics="accuracy,loss,bytes", at="best") == approx([0.5, 1.5, 4 * 80])
    assert means(metrics="accuracy,loss,bytes", at="last:2") == approx([0.6, 1.4, 6 * 80])


def test_results_have_a_row_for_each_series_and_metric_and_one_target(tmp_path):
    given = {name: write_run(tmp_path / name, val=[0.2] * 3) for name in "ab"}
    report = Report(given, metrics=["accuracy", "test_loss"], split="val", target=0.1)
    found = report.results.select(["method", "metric", "target"]).to_pylist()
    assert [tuple(row.values()) for row in found] == [
        (name, *rest) for name in "ab" for rest in (("val_accuracy", 0.1), ("test_loss", None))
    ]


def test_a_cell_says_when_fewer_seeds_have_its_metric(tmp_path):
    given = [
        write_run(tmp_path / "a", more={"test_regret": 2.0}, metrics={"regret": "<Metric>"}),
        write_run(tmp_path / "b", seed=1),
    ]
    text = latex(tmp_path, *given, metrics="accuracy,regret")
    assert cells(text) == [["fedavg", r"$70.0 \pm 0.0$", "$2.000$ (1)", "2"]]


@pytest.fixture
def table_of_marks(tmp_path):
    """A table in which every text of the user's holds LaTeX's special characters."""
    resolved = {"higher_is_better": {MARKS: False}, "test_sets": [MARKS]}
    more = {f"{MARKS}_test_{MARKS}": 1e-5, "epsilon": 2.0}
    given = {
        (method, setting): write_run(tmp_path / f"{n}{m}", more=more, resolved=resolved)
        for n, method in enumerate(("[a]\n\\end{tabular}", "*b"))
        for m, setting in enumerate((MARKS, "<x>"))
    }
    report = Report(given, metrics=["accuracy", *more])
    return report.write(tmp_path / "table.tex")


def test_users_text_is_escaped_in_headings_and_titles(table_of_marks, tmp_path):
    escaped = r"50\% \& \$x\_1\$ \textbackslash{}\{\textasciitilde{}\textasciicircum{}\#\}"
    text = table_of_marks.read_text(encoding="utf-8")
    assert f"on {escaped} $\\downarrow$" in text and f"\\emph{{{escaped}}}" in text
    assert text.count("\\end{tabular}") == 1
    own = latex(tmp_path, tmp_path / "00", metrics={MARKS: "loss"})  # and replaces that table
    assert f"Method & {escaped} $\\downarrow$ & Seeds" in own


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX")
def test_pdflatex_sets_the_table(table_of_marks):
    paper = table_of_marks.with_name("paper.tex")
    paper.write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", paper.name]
    done = subprocess.run(command, cwd=paper.parent, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": "accuracy,los"}, "Did you mean 'loss'"),
        ({"metrics": "accuracy,"}, "names of scores"),
        ({"metrics": []}, "names of scores"),
        ({"metrics": {"f1": object()}}, "names of scores"),
        ({"metric": "accuracy,loss"}, "Give several as metrics"),
        ({"metric": ["accuracy", "loss"]}, "Give several as metrics"),
    ],
)
def test_wrong_metrics_are_refused(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        Report(write_run(tmp_path / "a"), **options)


def test_a_metric_that_runs_declare_in_both_directions_is_refused(tmp_path):
    given = [
        write_run(
            tmp_path / str(up), metric="margin", resolved={"higher_is_better": {"margin": up}}
        )
        for up in (False, True)
    ]
    with pytest.raises(UsageError, match="a higher test_margin is better, and others"):
        Report(*given, metrics="margin")
