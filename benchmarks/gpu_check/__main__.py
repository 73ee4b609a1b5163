"""Checks fedjax_sim on this machine's GPU, and times it beside a PyTorch loop.

    python -m benchmarks.gpu_check [--parts=agreement,cnn35] [--out=FOLDER]

It needs JAX with CUDA and PyTorch, and neither a network nor an installed fedjax_sim. Each result
goes to results.json as it arrives. Without --parts, it runs the usual parts that have not passed
there yet, so that a second call goes on where the time limit stopped the first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks.gpu_check import agreement, timing
from benchmarks.gpu_check.parts import ON_REQUEST, TIMED
from benchmarks.gpu_check.processes import Session

PARTS = ("agreement", *TIMED)
_PROBE = """
import json, jax
cards = jax.devices()
print(json.dumps({"platform": cards[0].platform, "cards": [one.device_kind for one in cards]}))
"""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", help=f"with commas, from {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/check-gpu"))
    parser.add_argument("--seconds", type=float, default=440, help="the limit for all parts")
    parser.add_argument("--peers_python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--tiny", action="store_true", help="tries the check itself, on any device")
    given = parser.parse_args()
    if given.parts and (unknown := set(given.parts.split(",")) - set(PARTS)):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(PARTS)}")
    return given


def _describe_machine(session: Session) -> dict[str, Any]:
    probe = subprocess.check_output([sys.executable, "-c", _PROBE], env=session.environment)
    return json.loads(probe) | {"jax": jax.__version__, "tiny": session.tiny}


def _rows(part: str, session: Session) -> Iterator[dict[str, Any]]:
    """A part's results. Each has a "name", and a "fault" if something is wrong."""
    if session.seconds_left <= 0:
        yield {"name": "all", "fault": "not begun within the time limit"}
    elif part == "agreement":
        yield from agreement.compare(session)
    else:
        yield from timing.measure(TIMED[part], session)


def _line(part: str, row: dict[str, Any]) -> str:
    figures = (
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in row.items()
        if name != "name" and not isinstance(value, list)
    )
    return f"{part:15} {row['name']:28} {', '.join(figures)}"


def main() -> int:
    given, started = _arguments(), time.monotonic()
    given.out.mkdir(parents=True, exist_ok=True)
    path = given.out / "results.json"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDJAX_SIM_CACHE"] = scratch
        jax.config.update("jax_platforms", "cpu")  # this process makes jobs, and the reference
        session = Session(Path(scratch), given.peers_python, started + given.seconds, given.tiny)
        machine = _describe_machine(session)
        if machine["platform"] != "gpu" and not given.tiny:
            sys.exit("JAX sees no GPU. Give PYTHON a Python that has jax[cuda13] or jax[cuda12].")
        if machine["platform"] == "gpu":
            session.environment["JAX_PLATFORMS"] = "cuda"  # the stricter case: no CPU back end
        results = json.loads(path.read_bytes()) if path.exists() else {"machine": machine}
        if results["machine"] != machine:
            sys.exit(f"{path} is of another machine or scale. Choose another --out.")
        print(f"JAX {jax.__version__} on {', '.join(machine['cards'])}", flush=True)

        def has_passed(part: str) -> bool:
            return results.get(part, {}).get("passed", False)

        usual = [part for part in PARTS if part not in ON_REQUEST and not has_passed(part)]
        parts = given.parts.split(",") if given.parts else usual
        for part in parts:
            found = results[part] = {"passed": False, "rows": []}
            began = time.monotonic()
            for row in _rows(part, session):
                print(_line(part, row), flush=True)
                found["rows"].append(row)
                _save(path, results)
            found["passed"] = not any("fault" in row for row in found["rows"])
            found["seconds"] = round(time.monotonic() - began)
            _save(path, results)
    failed = [part for part in parts if not has_passed(part)]
    print(f"Not passed: {', '.join(failed)}." if failed else "All passed.", f"See {path}.")
    return int(bool(failed))


def _save(path: Path, results: dict[str, Any]) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=2))
    draft.replace(path)


if __name__ == "__main__":
    sys.exit(main())
