import numpy as np
import pytest
from matplotlib import rc_context
from PIL import Image

from fedjax_sim.report.population import draw_population, population_figure


@pytest.mark.parametrize("sizes", [[7], [600] * 5, [1, 1, 2, 3, 50_000], range(1, 500)])
def test_the_histogram_holds_every_client(sizes):
    (axes,) = population_figure("t", np.array(sizes), None).axes
    assert sum(bar.get_height() for bar in axes.patches) == len(sizes)


def test_bars_are_each_clients_shares_in_the_order_of_their_commonest_label():
    counts = np.array([[1, 3], [5, 0], [6, 2]])
    mix = population_figure("t", counts.sum(axis=1), counts, ["no", "yes"]).axes[1]
    heights = [[bar.get_height() for bar in bars] for bars in mix.containers]
    assert heights == [[1, 0.75, 0.25], [0, 0.25, 0.75]]
    assert [bar.get_y() for bar in mix.containers[1]] == heights[0]
    assert [text.get_text() for text in mix.get_legend().get_texts()] == ["yes", "no"]


def test_many_classes_make_a_heat_map_of_the_commonest_whose_darkest_row_is_named():
    counts = np.ones((300, 150), int)
    counts[:, 51:] += 1
    counts[:, 142] = 500
    mix = population_figure("t", counts.sum(axis=1), counts).axes[1]
    shares = mix.images[0].get_array()
    assert shares.shape == (100, 100)
    names = dict(zip(mix.get_yticks(), mix.get_yticklabels(), strict=True))
    assert names[shares[:, 0].argmax()].get_text() == "142"


def test_labels_are_drawn_as_text_whatever_they_hold(tmp_path):
    names = [r"$\nonsense$", "\n", "_hidden"]
    draw_population(tmp_path / "a.png", "t", np.array([3]), np.ones((1, 3), int), names)
    assert Image.open(tmp_path / "a.png").format == "PNG"


def test_a_users_settings_for_tex_and_formulas_do_not_reach_the_picture(tmp_path):
    arguments = "a_b", np.array([3]), np.ones((1, 2), int), ["50%", "$5 to $10"]
    draw_population(tmp_path / "plain.png", *arguments)
    with rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        draw_population(tmp_path / "styled.png", *arguments)
    assert (tmp_path / "styled.png").read_bytes() == (tmp_path / "plain.png").read_bytes()
