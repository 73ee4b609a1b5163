import re
from pathlib import Path

import fedjax_sim as fs
from tests import support

ROOT = Path(__file__).parent.parent


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_training_pages_examples_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = python_blocks("docs/training.md")
    assert len(blocks) == 2
    for block in blocks:
        exec(block, names := {})
        assert names["summary"]["test_accuracy"] > 0.34  # the commonest label has a third


def test_the_readmes_loop_runs_on_a_small_stand_in(monkeypatch, capsys):
    monkeypatch.setattr(fs, "load_data", lambda *args, **settings: support.federation(), False)
    (block,) = python_blocks("README.md")
    exec(block.replace("leaf_cnn", "logreg"), {})
    assert float(capsys.readouterr().out.splitlines()[-1]) > 0.6


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page.name, page.parent / target)
        for page in pages
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert len(links) > 20
    assert [link for link in links if not link[1].exists()] == []
