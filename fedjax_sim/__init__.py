"""A federated-learning simulator in JAX.

The public interface is the names in __init__.pyi, and those that the docs give with their modules.
They load on first use, so that importing the package does not start JAX.
"""

import ast
import importlib
import os
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# Without this, a call on a GPU returns only once its loops have ended, so the host can neither plan
# ahead nor feed a second GPU. XLA reads it as JAX starts, perhaps before any other module loads.
os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")

_MODULE_OF = {
    alias.name: str(statement.module)
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(_MODULE_OF[name])
    if hasattr(module, "__path__"):  # a package, of which the name is a module
        return importlib.import_module(f"{module.__name__}.{name}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
