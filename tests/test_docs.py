import re
from pathlib import Path

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.data.catalog import DATASETS, training_defaults
from tests import support

ROOT = Path(__file__).parent.parent


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_training_pages_examples_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = python_blocks("docs/training.md")
    assert len(blocks) == 2
    for block in blocks:
        exec(block, names := {})
        assert names["summary"]["test_accuracy"] > 0.34  # the commonest label has a third


@pytest.mark.slow
def test_the_tutorial_ends_in_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(python_blocks("docs/tutorial.md")), names := {})
    assert names["summary"]["global_test_accuracy"] > 0.7  # the commonest label has 0.6
    table = (tmp_path / "table.tex").read_text(encoding="utf-8")
    assert all(word in table for word in ("Macro F1", "Ours", "SCAFFOLD", "bf"))


@pytest.mark.slow
def test_the_page_on_the_pure_round_runs():
    exec("\n".join(python_blocks("docs/jax.md")), names := {})
    assert names["losses"][1] < names["losses"][0]
    rate, mu, model = names["gradients"]
    assert all(0 < np.abs(one).max() < np.inf for one in (rate, mu, *model.params.values()))


@pytest.mark.slow
def test_the_text_pages_example_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{n % 4},It is {('bad,sad', 'good,glad')[n % 3 > 0]}\n" for n in range(40))
    Path("reviews.csv").write_text("client,review,mood\n" + "".join(rows))
    exec("\n".join(python_blocks("docs/data-text.md")), names := {})
    assert names["moods"].tolist() == ["glad", "sad"]


@pytest.mark.slow
def test_the_page_on_lora_improves_a_model_with_little_traffic(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(python_blocks("docs/lora.md")), names := {})
    base, tuned = names["base"], names["tuned"]
    assert tuned["test_loss"] < base["test_loss"]
    assert tuned["client_bytes_up"] < 0.04 * base["client_bytes_up"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["asynchronous", "topologies", "uneven-clients", "cohorts"])
def test_the_examples_beyond_the_synchronous_star_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(python_blocks(f"docs/{page}.md")), names := {})
    assert names.get("summary", names.get("metrics"))["bytes_up"] > 0


def test_the_readmes_loop_runs_on_a_small_stand_in(monkeypatch, capsys):
    monkeypatch.setattr(fs, "load_data", lambda *args, **settings: support.federation(), False)
    (block,) = python_blocks("README.md")
    exec(block.replace("leaf_cnn", "logreg"), {})
    assert float(capsys.readouterr().out.splitlines()[-1]) > 0.6


def test_the_training_page_has_every_data_sets_defaults():
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    table = re.search(r"^\| `--dataset`.*?\n\n", page, re.DOTALL | re.MULTILINE)[0]
    header, _, *rows = (
        line.replace("`", "").strip("| ").split(" | ") for line in table.splitlines()[:-1]
    )
    names = [flag.split()[0].removeprefix("--") for flag in header[1:]]
    stated = {
        dataset: [model, *(None if "from the data" in cell else float(cell) for cell in numbers)]
        for datasets, model, *numbers in rows
        for dataset in datasets.split(", ")
    }
    assert stated == {
        dataset: [training_defaults(dataset)[name] for name in names]
        for dataset in (*DATASETS, "tfds:NAME")
    }


def anchors(page):
    """Those that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page.name, page.parent / (file or page.name), anchor)
        for page in pages
        for file, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        )
    ]
    assert len(links) > 20
    assert [link for link in links if not link[1].exists()] == []
    assert [link for link in links if link[2] and link[2] not in anchors(link[1])] == []
