"""Hashes a function that JAX does not trace, without calling it: a sampler may keep state."""

import dis
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType, FunctionType
from typing import Any


def bytecode_digest(function: Callable[..., Any]) -> str:
    """A hash of a function's instructions, and of the constants and helpers that they read.

    Lists, arrays, other objects, and variables that the function assigns may be its state, and
    count only by their type. Comments and names of variables do not count.

    >>> def scaled(factor):
    ...     return lambda x: factor * x
    >>> [bytecode_digest(scaled(2)) == bytecode_digest(scaled(other)) for other in (2, 3)]
    [True, False]
    """
    return hashlib.sha256("\n".join(_words(function, set())).encode()).hexdigest()[:16]


def _words(value: Any, seen: set[FunctionType]) -> Iterator[str]:
    if value is None or isinstance(value, Number | str | bytes):
        yield repr(value)
    elif isinstance(value, frozenset):
        yield from sorted(word for item in value for word in _words(item, seen))
    elif isinstance(value, tuple):
        yield from (word for item in value for word in _words(item, seen))
    elif isinstance(value, partial):
        yield from _words((value.func, value.args, *value.keywords.items()), seen)
    elif isinstance(value, FunctionType):
        if value not in seen:
            seen.add(value)
            yield from _function_words(value, seen)
    elif inspect.ismethod(value):
        yield from _words(value.__func__, seen)
    elif hasattr(value, "__wrapped__"):  # as by jax.jit
        yield from _words(value.__wrapped__, seen)
    elif name := getattr(value, "__name__", None):  # a module, a class or a built-in
        yield str(name)
    else:
        yield from _words((type(value), type(value).__call__ if callable(value) else None), seen)


def _function_words(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    yield from _words((function.__defaults__, *(function.__kwdefaults__ or {}).items()), seen)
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
            yield from _words(value, seen)
        elif one.opcode in (*dis.hasconst, *dis.hasname):
            yield from _words(one.argval, seen)
        else:
            yield str(one.arg)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of some code, and of the functions and comprehensions inside it."""
    for one in dis.get_instructions(code):
        yield one
        if isinstance(one.argval, CodeType):
            yield from _instructions(one.argval)
