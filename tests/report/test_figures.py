"""What the figures plot, and what the page holds."""

import re

import matplotlib
import numpy as np
import pytest
from pytest import approx

from fedjax_sim import Report, UsageError
from fedjax_sim.report.series import Curve
from fedjax_sim.report.view import downsample
from tests.report.folders import OFFSETS, SIZES, read_page, write_leaf, write_run, write_sweep
from tests.test_docs import python_blocks

IDS = ("007", "<b>$x_1$</b>", "客户", "=1+1\x00")
GROUPS = ("$\\bad{$", "$\\bad{$", "_مرحبا", "_مرحبا")
FINAL = 0.7 - 0.015 + OFFSETS


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", ids=IDS, groups=GROUPS)


def band(collection, x):
    vertices = collection.get_paths()[0].vertices
    heights = vertices[vertices[:, 0] == x, 1]
    return heights.min(), heights.max()


def test_one_run_has_percentile_bands_under_both_weightings(run):
    panels = Report(run).figure("progress").axes
    for axes, each in zip(panels, (np.repeat(FINAL, SIZES), FINAL), strict=True):
        assert band(axes.collections[0], 6) == approx(np.percentile(each, [10, 90]))
        assert [line.get_ydata()[-1] for line in axes.lines] == approx(
            [np.median(each), each.mean()]
        )


def test_seeds_give_a_mean_and_a_range_and_a_diverged_one_its_own_line(tmp_path, run):
    seeds = [write_run(tmp_path / str(n), [0.3, 0.3, last]) for n, last in enumerate((0.4, 0.8))]
    seeds.append(write_run(tmp_path / "2", [0.25], status="diverged"))
    axes = Report({"A": seeds, "B": run}).figure("progress").axes[0]
    mean, diverged, other = axes.lines
    assert (mean.get_ydata()[-1], *band(axes.collections[0], 6)) == approx((0.6, 0.4, 0.8))
    assert diverged.get_xydata().tolist() == [[2, approx(0.25)]]
    assert mean.get_color() != other.get_color() and mean.get_linestyle() != other.get_linestyle()


def test_a_series_that_explodes_does_not_set_the_scale(tmp_path):
    sound = write_run(tmp_path / "a", [3, 2, 1], metric="rmse")
    wild = write_run(tmp_path / "b", [3, 1e9, 1e18], metric="rmse", status="diverged", client_lr=9)
    report = Report(sound, wild)
    assert 3 < report.figure("progress").axes[0].get_ylim()[1] < 100
    assert report.figure("distribution").axes[1].get_xlim()[1] < 2


def test_the_figures_of_costs_and_clients_plot_the_records(run):
    report = Report(run)
    by_bytes, by_flops = (axes.lines[0].get_xdata() for axes in report.figure("costs").axes)
    assert (list(by_bytes), list(by_flops)) == ([160, 320, 480], [2200, 4000, 6200])
    cells = report.figure("client_flops").axes[0].images[0].get_array().filled(0)
    assert cells[[0, 3]].tolist() == [[0, 1400, 1400, 0, 0, 1400], [0, 0, 100, 100, 0, 0]]
    shares = report.figure("distribution").axes[1].lines[0].get_xydata()
    assert shares[1:] == approx(np.column_stack([FINAL, [25, 50, 75, 100]]))
    sizes = report.figure("client_size").axes[0].lines[0].get_xydata()
    assert sizes == approx(np.column_stack([SIZES, FINAL]))
    by_sample, by_client = (axes.lines[0].get_xdata() for axes in report.figure("groups").axes)
    assert by_client == approx([FINAL[:2].mean(), FINAL[2:].mean()])
    assert by_sample == approx([FINAL[:2] @ SIZES[:2] / 3, FINAL[2:] @ SIZES[2:] / 17])
    with pytest.raises(UsageError, match="no data for the figure tuning"):
        report.figure("tuning")


def test_a_run_without_a_privacy_guarantee_is_named_and_not_drawn_against_epsilon(tmp_path):
    given = {str(e): write_run(tmp_path / str(e), more={"epsilon": e}) for e in (2.0, np.inf)}
    axes = Report(given).figure("costs").axes[-1]
    assert (axes.get_title(), axes.get_xlim()[1]) == ("Unknown or none: inf", approx(2.1))


def test_a_long_curve_keeps_its_ends_and_its_shape():
    rounds = np.arange(1, 10_001)
    short = downsample(Curve(rounds, 3.0 * rounds[None]), 50)
    assert (len(short.rounds), short.rounds[0], short.rounds[-1]) == (50, 1, 10_000)
    assert short.mean == approx(3 * short.rounds)


@pytest.mark.filterwarnings("error")
def test_names_stay_text_on_the_page_and_the_users_matplotlib_is_left_alone(tmp_path):
    more = {"simulated_seconds": 3600, "conflict_share": 0.5}
    run = write_run(tmp_path / "run", ids=IDS, groups=GROUPS, more=more, model="a<script>")
    with matplotlib.rc_context({"text.usetex": True}):
        before = dict(matplotlib.rcParams.copy())
        html, texts = read_page(Report(run), tmp_path)
        assert dict(matplotlib.rcParams.copy()) == before
    assert "<script>" not in html and "<b>" not in html and "\x00" not in html
    cells = re.findall(r"<tr><td[^>]*>([^<]*)", html.partition("The worst clients")[2])
    assert cells[:4] == ["007", "&lt;b&gt;$x_1$&lt;/b&gt;", "客户", "=1+1\\x00"]
    assert {*IDS[:3], "=1+1\\x00"} <= set(texts["client_flops"])
    assert set(GROUPS) <= set(texts["groups"])
    assert "Simulated time (h)" in texts["costs"] and "Conflict share (%)" in texts["diagnostics"]


@pytest.mark.filterwarnings("error")
def test_runs_without_an_evaluation_or_flops_still_get_a_page(tmp_path):
    html, texts = read_page(Report(write_run(tmp_path / "a", [], status=None, rounds=9)), tmp_path)
    assert "The run a is unfinished, after 0 of 9 rounds" in html and not texts
    run = write_run(tmp_path / "b", [], status="diverged")
    (run / "rounds.csv").write_text("round,train_loss,flops,bytes_up,bytes_down\n1,1e30,,8,8\n")
    html, texts = read_page(Report(run), tmp_path)
    assert "The run b diverged after 1 rounds" in html
    assert "Training loss" in texts["progress"] and "Unknown" in texts["costs"]


def test_leafs_stat_file_alone_gives_the_figures_of_scores(tmp_path):
    names = Report(write_leaf(tmp_path, sys=None)).figure_names
    assert {"progress", "loss", "distribution", "client_size"} <= set(names)
    assert not {"costs", "traffic", "client_flops", "groups"} & set(names)


def test_a_large_grid_colours_the_best_on_validation_data_not_on_test_data(tmp_path):
    trials = [
        (None, "tune", {"client_lr": n}, [0.3 + n / 50] * 3, [0.9 - n / 50] * 3) for n in range(12)
    ]
    report = Report(write_sweep(tmp_path / "sweep", trials))
    labels = [text.get_text() for text in report.figure("progress").legends[0].get_texts()]
    assert labels == [*(f"fedavg, client_lr={n}" for n in range(11, 3, -1)), "The other 4"]
    best, line = report.figure("tuning").axes[0].lines
    assert best.get_xydata().tolist() == [[11, approx(0.52)]]
    assert line.get_ydata() == approx(0.3 + np.arange(12) / 50)


def test_a_report_replaces_its_own_page_and_lists(tmp_path, run, monkeypatch):
    monkeypatch.setattr("fedjax_sim.report.report._picture", lambda *_: b"fedjax-sim report")
    monkeypatch.setattr(Report, "figure", lambda *_: None)
    for metric in ("accuracy", "loss"):
        report = Report(run, metric=metric)
        written = [report.write(tmp_path / "page.html"), *report.export(tmp_path)]
    texts = [path.read_text(encoding="utf-8") for path in written if path.suffix == ".csv"]
    assert len(texts) == 3 and all("test_loss" in text for text in texts)
    assert "Test loss at the final round" in written[0].read_text(encoding="utf-8")


def test_the_example_in_the_docs_runs(tmp_path, monkeypatch, few_figures):
    (block,) = python_blocks("docs/report.md")
    for seed, name in enumerate("abc"):
        write_run(tmp_path / "runs" / name, seed=seed)
    monkeypatch.chdir(tmp_path)
    exec(block, {})
    assert {path.suffix for path in tmp_path.glob("*.*")} == {".html", ".pdf", ".png", ".tex"}
