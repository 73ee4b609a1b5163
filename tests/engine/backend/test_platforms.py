import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fedjax_sim as fs


def test_only_the_cpu_back_end_imports_jaxlib():
    package, importers = Path(fs.__file__).parent, set()
    for path in package.rglob("*.py"):
        if "jaxlib" not in (source := path.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom) and "jaxlib" in ast.unparse(node):
                importers.add(path.parent.relative_to(package).as_posix())
    assert importers == {"engine/backend/cpu"}


@pytest.mark.slow
def test_the_cpu_back_end_is_imported_on_its_first_use():
    program = """
import sys
from fedjax_sim import Simulation, sweep, train
from fedjax_sim.engine.backend.platforms import backend_for

for platform in ("tpu", "gpu", "cpu"):
    backend_for(platform)
    assert ("fedjax_sim.engine.backend.cpu" in sys.modules) == (platform == "cpu"), platform
"""
    subprocess.run([sys.executable, "-c", program], check=True)
