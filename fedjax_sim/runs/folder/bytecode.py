"""Hashes a function that JAX does not trace, without calling it: a sampler may keep state."""

import dis
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np


def bytecode_digest(function: Callable[..., Any], *, contents: bool = False) -> str:
    """A hash of a function's instructions, and of the constants and helpers that they read.

    Comments and names of variables do not count, and nor do variables that the function assigns.

    Args:
        function: Any callable.
        contents: Whether lists, dictionaries, sets and arrays count by their content, and the
            object of a method or a callable by its attributes. Else they count by their type.

    >>> def scaled(factor):
    ...     return lambda x: factor * x
    >>> [bytecode_digest(scaled(2)) == bytecode_digest(scaled(other)) for other in (2, 3)]
    [True, False]
    """
    words = _words(function, _Walk(contents, {}))
    return hashlib.sha256("\n".join(words).encode()).hexdigest()[:16]


class _Walk(NamedTuple):
    contents: bool
    seen: dict[int, Any]  # by id; holding the object keeps its id from being used again

    def enters(self, value: Any) -> bool:
        """Whether `value` is met for the first time. Functions and lists may hold themselves."""
        is_new = id(value) not in self.seen
        self.seen[id(value)] = value
        return is_new


def _words(value: Any, walk: _Walk) -> Iterator[str]:
    if value is None or isinstance(value, Number | str | bytes):
        yield repr(value)
    elif walk.contents and isinstance(value, list | dict):
        if walk.enters(value):
            yield from _words(tuple(value.items() if isinstance(value, dict) else value), walk)
    elif walk.contents and isinstance(value, np.ndarray | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        if array.dtype.hasobject:
            yield from _words(array.tolist(), walk)
        else:
            yield f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    elif isinstance(value, frozenset) or (walk.contents and isinstance(value, set)):
        yield from sorted(word for item in value for word in _words(item, walk))
    elif isinstance(value, tuple):
        yield from (word for item in value for word in _words(item, walk))
    elif isinstance(value, partial):
        yield from _words((value.func, value.args, *value.keywords.items()), walk)
    elif isinstance(value, FunctionType):
        if walk.enters(value):
            yield from _function_words(value, walk)
    elif inspect.ismethod(value):
        yield from _words(value.__func__, walk)
        yield from _attribute_words(value.__self__, walk)
    elif hasattr(value, "__wrapped__"):  # as by jax.jit
        yield from _words(value.__wrapped__, walk)
    elif name := getattr(value, "__name__", None):  # a module, a class or a built-in
        yield str(name)
    else:
        yield from _words((type(value), type(value).__call__ if callable(value) else None), walk)
        if callable(value):
            yield from _attribute_words(value, walk)


def _attribute_words(owner: Any, walk: _Walk) -> Iterator[str]:
    if walk.contents:
        yield from _words(getattr(owner, "__dict__", None), walk)


def _function_words(function: FunctionType, walk: _Walk) -> Iterator[str]:
    yield from _words((function.__defaults__, *(function.__kwdefaults__ or {}).items()), walk)
    instructions = list(_instructions(function.__code__))
    assigned = {one.argval for one in instructions if one.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {}
    for name, cell in cells:
        with suppress(ValueError):  # the enclosing function has not set it
            closure[name] = cell.cell_contents
    for one in instructions:
        yield one.opname
        if one.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            known = function.__globals__ if one.opname == "LOAD_GLOBAL" else closure
            value = one.argval if one.argval in assigned else known.get(one.argval, one.argval)
            # A helper from another module is a library's, and counts by its name.
            imported = known is not closure and isinstance(value, FunctionType)
            if imported and value.__module__ != function.__module__:
                value = value.__qualname__
            yield from _words(value, walk)
        elif one.opcode in (*dis.hasconst, *dis.hasname):
            yield from _words(one.argval, walk)
        else:
            yield str(one.arg)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of some code, and of the functions and comprehensions inside it."""
    for one in dis.get_instructions(code):
        yield one
        if isinstance(one.argval, CodeType):
            yield from _instructions(one.argval)
