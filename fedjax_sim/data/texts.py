"""Raw text as rows of token ids, by a checkpoint's tokenizer or as words.

Rows are padded on the right with NO_TOKEN, which is no id of any tokenizer. So a tokenizer needs no
token for padding, and its end-of-text token is never taken for one.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from fedjax_sim.data.columns import offsets_of
from fedjax_sim.data.tokens import BOS, EOS, NO_TOKEN, plain_words


@dataclass(frozen=True, eq=False)
class Texts:
    """A column of text that is yet to be tokenized.

    Where `y` is such a column, it holds what is to be predicted token by token, and `x` holds the
    prompts. A plain text follows an empty prompt.
    """

    values: Sequence[str]

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def concatenate(cls, columns: Sequence["Texts"]) -> "Texts":
        return cls(list(chain.from_iterable(column.values for column in columns)))


def to_predict(texts: Sequence[str]) -> dict[str, Texts]:
    """The fields of texts that have no prompt, and whose every token is to be predicted."""
    return {"x": Texts([""] * len(texts)), "y": Texts(texts)}


class Tokenizer(Protocol):
    """Cuts texts into ids.

    Attributes:
        opening: The ids before every text.
        closing: The ids after a text that is classified.
        end: The id that is predicted after a text's last token, if any.
    """

    opening: list[int]
    closing: list[int]
    end: int | None

    def encode(self, texts: Sequence[str]) -> Iterator[list[int]]: ...


class Words:
    """A Tokenizer that numbers words as they appear. `names` maps each to its number."""

    def __init__(self, next_token: bool) -> None:
        self.names = {BOS: 0, EOS: 1} if next_token else {}
        self.opening, self.closing = [0] * next_token, list[int]()
        self.end = 1 if next_token else None

    def encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        names = self.names
        for text in texts:
            yield [names.setdefault(word, len(names)) for word in plain_words(text)]


class Ragged(NamedTuple):
    """Sequences of ids, one after another."""

    ids: np.ndarray  # int32 [total]
    sizes: np.ndarray  # [sequences]

    @classmethod
    def of(cls, sequences: Iterable[list[int]]) -> "Ragged":
        ids, sizes = array("i"), array("q")
        for sequence in sequences:
            ids.extend(sequence)
            sizes.append(len(sequence))
        return cls(np.frombuffer(ids, np.int32), np.frombuffer(sizes, np.int64))

    @property
    def starts(self) -> np.ndarray:
        return offsets_of(self.sizes)[:-1]

    def rows(self, starts: np.ndarray, sizes: np.ndarray, length: int) -> np.ndarray:
        """`sizes[i]` ids from each of `starts`, padded to [len(starts), length]."""
        rows = np.full((len(starts), length), NO_TOKEN, np.int32)
        rows[np.arange(length) < sizes[:, None]] = self.ids[
            np.repeat(starts, sizes) + _ranks(sizes)
        ]
        return rows


class TokenWindows(NamedTuple):
    """Examples of next-token prediction. `y[i, t]` follows `x[i, t]`, or is NO_TOKEN."""

    x: np.ndarray  # [windows, length]
    y: np.ndarray
    owners: np.ndarray  # [windows], the text that each is cut from
    cut_prompts: int  # how many prompts lost their start


def whole_texts(tokenizer: Tokenizer, texts: Sequence[str], *, closed: bool) -> Ragged:
    """Each text's ids with those that open it and, if it is `closed`, those that close it."""
    closing = tokenizer.closing if closed else []
    blank = [] if tokenizer.end is None else [tokenizer.end]  # a model needs one real token
    return Ragged.of(
        [*tokenizer.opening, *ids, *closing] or blank for ids in tokenizer.encode(texts)
    )


def first_tokens(texts: Ragged, closing: Sequence[int], length: int) -> np.ndarray:
    """The start of each text as a row. One that is cut still ends with the ids `closing`."""
    rows = texts.rows(texts.starts, np.minimum(texts.sizes, length), length)
    if 0 < len(closing) < length:
        rows[texts.sizes > length, -len(closing) :] = closing
    return rows


def last_tokens(texts: Ragged, length: int) -> np.ndarray:
    """The end of each text as a row."""
    sizes = np.minimum(texts.sizes, length)
    return texts.rows(texts.starts + texts.sizes - sizes, sizes, length)


def prompted_texts(
    tokenizer: Tokenizer, prompts: Sequence[str], responses: Sequence[str]
) -> tuple[Ragged, np.ndarray]:
    """The ids of each prompt, its response and the end token, and how many are not the response's.

    A prompt is tokenized alone, so that it has the ids that it will have when a response is wanted.
    """
    end, given = [] if tokenizer.end is None else [tokenizer.end], array("q")

    def sequences() -> Iterator[list[int]]:
        pairs = zip(tokenizer.encode(prompts), tokenizer.encode(responses), strict=True)
        for prompt, response in pairs:
            given.append(len(tokenizer.opening) + len(prompt))
            yield [*tokenizer.opening, *prompt, *response, *([] if response[-1:] == end else end)]

    return Ragged.of(sequences()), np.frombuffer(given, np.int64)


def windows(texts: Ragged, given: np.ndarray, length: int) -> TokenWindows:
    """Cuts texts into windows that do not overlap, so that each target is in exactly one.

    The first `given[i]` tokens of text i are no targets. If the text needs more than one window,
    its start is left out as far as that makes it fit, or leaves half a window of given tokens.
    """
    inputs = np.where(texts.sizes > given, texts.sizes - 1, 0)
    skipped = np.maximum(0, np.minimum(inputs - length, given - (length + 1) // 2))
    counts = -((skipped - inputs) // length)
    owners = np.repeat(np.arange(len(counts)), counts)
    places = skipped[owners] + length * _ranks(counts)
    starts, sizes = texts.starts[owners] + places, np.minimum(inputs[owners] - places, length)
    x, y = (texts.rows(starts + shift, sizes, length) for shift in (0, 1))
    y[np.arange(length) < (given[owners] - places - 1)[:, None]] = NO_TOKEN
    return TokenWindows(x, y, owners, int(np.count_nonzero(skipped)))


def _ranks(sizes: np.ndarray) -> np.ndarray:
    """0 to `size - 1` for each of `sizes`, one run after another."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], sizes)
