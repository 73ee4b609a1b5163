"""Cuts the World Library edition of Shakespeare (Gutenberg's eBook 100 of 1994) into roles.

The rules are LEAF's, so that the roles are the same. But works are found by their bylines and not
by line numbers, a text that the rules do not fit is refused, and the copyright notice is skipped:
LEAF makes two roles of it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import open_text, reading

_BYLINE = "by William Shakespeare"
_NOTICE = re.compile(r"^<<THIS ELECTRONIC VERSION[^<>]*>>", re.MULTILINE)
_SPEECH = re.compile(r"  ([A-Za-z][A-Za-z ]*)\. (.*)")
_FLUSH_SPEECH = re.compile(r"([A-Z][A-Z ]*)\. (.*)")  # The Comedy of Errors is not indented
_HEADING = re.compile(r"\s*(ACT|SCENE) [IVX\d]", re.IGNORECASE)
# In the edition, at least 92% of a play's lines are spoken, in speeches of 5.2 lines on average
# or fewer. A text far from that is laid out in some other way.
_LEAST_SPOKEN = 0.7
_MOST_LINES_A_SPEECH = 15


@dataclass(frozen=True)
class Role:
    play: str
    name: str
    text: str

    @property
    def id(self) -> str:
        return re.sub(r"\W+", "_", f"{self.play}_{self.name}")


@dataclass(frozen=True)
class _Speeches:
    lines: dict[str, list[str]]  # by speaker
    speeches: int

    @property
    def spoken(self) -> int:
        return sum(map(len, self.lines.values()))


def read_roles(file: Path) -> list[Role]:
    """The roles of more than two lines, in the plays that have at least two roles."""
    with reading(file, UnicodeError), open_text(file) as stream:
        lines = _NOTICE.sub("", stream.read()).split("\n")
    roles = []
    for title, body in _works(lines):
        ends = [index for index, line in enumerate(body) if line.strip(" -") == "THE END"]
        body, after = (body[: ends[0]], body[ends[0] :]) if ends else (body, [])
        best = max(_read_indented(body), _read_flush(body), key=lambda parsed: parsed.speeches)
        written = sum(1 for line in body if line.strip())
        if any(map(_HEADING.match, after)):
            raise _other_edition(file, f"a play after {title} has no byline")
        if best.speeches * 100 < written and not any(map(_HEADING.match, body)):
            continue  # a poem
        if not _LEAST_SPOKEN * written <= best.spoken <= _MOST_LINES_A_SPEECH * best.speeches:
            raise _other_edition(file, f"the speeches in {title} are not laid out as there")
        if not ends:
            raise UsageError(f"{file} is cut short: {title} does not reach 'THE END'.")
        if len(best.lines) > 1:
            roles += [
                Role(title, name, re.sub(" +", " ", " ".join(spoken) + " "))
                for name, spoken in best.lines.items()
                if len(spoken) > 2
            ]
    if not roles:
        raise _other_edition(file, f"it has no play under the line {_BYLINE!r}")
    return roles


def _other_edition(file: Path, sign: str) -> UsageError:
    return UsageError(
        f"{file} is not the 1994 edition of Gutenberg's eBook 100, which LEAF's roles come from: "
        f"{sign}. Leave --data out to download that edition."
    )


def _works(lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each title, which is the last line above a byline, with the lines up to the next byline."""
    bylines = [index for index, line in enumerate(lines) if line.strip() == _BYLINE]
    for start, end in zip(bylines, [*bylines[1:], len(lines)], strict=False):
        above = [line.strip() for line in lines[max(0, start - 7) : start] if line.strip()]
        if above:
            yield above[-1], lines[start + 1 : end]


def _read_indented(body: Sequence[str]) -> _Speeches:
    """A speech opens two spaces in, and goes on in the lines that are four or more in."""
    lines: dict[str, list[str]] = {}
    current, speeches = None, 0
    for line in body:
        if opening := _SPEECH.match(line):
            current = lines.setdefault(opening[1].upper(), [])
            current.append(opening[2])
            speeches += 1
        elif current is not None and line.startswith("    "):
            current.append(line[4:])
    return _Speeches(lines, speeches)


def _read_flush(body: Sequence[str]) -> _Speeches:
    """A speech opens at the margin, and goes on until a heading or an exit."""
    lines: dict[str, list[str]] = {}
    current, speeches = None, 0
    for line in body:
        if _HEADING.match(line) or line.startswith("<"):
            current = None
        elif opening := _FLUSH_SPEECH.match(line):
            current = lines.setdefault(opening[1], [])
            current.append(opening[2])
            speeches += 1
        elif current is not None and line.strip():
            current.append(line)
    return _Speeches(lines, speeches)
