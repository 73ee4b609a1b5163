"""Text as tokens: LEAF's alphabet, two ways to cut text into words, and vocabularies."""

import html
import re
import string
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.prepare.pool import Coded, Pool
from fedjax_sim.data.readers.files import open_text, reading

PADDING, UNKNOWN = 0, 1  # their ids in every vocabulary of words
PAD, UNK, BOS, EOS = "<pad>", "<unk>", "<bos>", "<eos>"
DEFAULT_VOCAB_SIZE = 10_000
ALPHABET = f"\n !\"&'(),-.{string.digits}:;>?{string.ascii_uppercase}[]{string.ascii_lowercase}}}"

_TWEET_TOKEN = re.compile(rf"{UNK}|[\w']+|[.,!?;]")
_PLACEHOLDERS = (
    (re.compile(r"\bhttps?:\S+"), " <url> "),
    (re.compile(r"(?<![\w/])/?u/[\w-]+"), " <user> "),
    (re.compile(r"(?<![\w/])/?r/\w+"), " <subreddit> "),
)
_COMMENT_TOKEN = re.compile(
    r"<(?:url|user|subreddit)>|[:;=]-?[()dp](?!\w)|\d+(?:[.,:]\d+)+|\w+(?:['-]\w+)*|\.{2,}|\S"
)


def character_ids(text: str) -> np.ndarray:
    """Each character's index in ALPHABET. Any other gets the last index, as LEAF's targets do."""
    table = np.full(128, len(ALPHABET) - 1, np.uint8)
    table[list(ALPHABET.encode())] = np.arange(len(ALPHABET))
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    return table[np.minimum(points, 127)]


def tweet_words(tweet: str) -> list[str]:
    """LEAF's tokens, but in lower case, which is how GloVe's word list has them."""
    return _TWEET_TOKEN.findall(unicodedata.normalize("NFC", tweet).replace("\u2019", "'").lower())


def comment_words(comment: str) -> list[str]:
    """Lower-case ASCII tokens, with placeholders for links, users and subreddits."""
    # Removing a typographic apostrophe would make "it's" and "its" one word.
    plain = " ".join(html.unescape(comment).replace("\u2019", "'").split())
    plain = plain.encode("ascii", "ignore").decode().lower()
    for pattern, placeholder in _PLACEHOLDERS:
        plain = pattern.sub(placeholder, plain)
    return _COMMENT_TOKEN.findall(plain)


def comment_chunks(words: Sequence[str], length: int) -> list[tuple[list[str], list[str]]]:
    """A comment cut into pairs of inputs and targets, which are the inputs shifted by one."""
    inputs, targets = [BOS, *words], [*words, EOS]
    return [
        (inputs[at : at + length], targets[at : at + length])
        for at in range(0, len(inputs), length)
    ]


def code_words(examples: Iterable[Sequence[str]], length: int) -> Coded:
    """The first `length` words of each example, [examples, length], padded on the right."""
    index: dict[str, int] = {}
    codes, padding = array("i"), [-1] * length
    for words in examples:
        codes.extend([index.setdefault(word, len(index)) for word in words[:length]])
        codes.extend(padding[len(words) :])
    return Coded(np.frombuffer(codes, np.int32).reshape(-1, length), tuple(index))


def word_ids(words: Coded, vocabulary: Sequence[str]) -> np.ndarray:
    return words.lookup({word: i for i, word in enumerate(vocabulary)}, UNKNOWN, PADDING)


def fit(pool: Pool, train: np.ndarray, config: DataConfig) -> Pool:
    """Reads a vocabulary or builds one from the training rows, and turns words into ids."""
    texts = {k: pool.fields[k] for k in ("x", "y") if isinstance(pool.fields[k], Coded)}
    special = (PAD, UNK, BOS, EOS) if "y" in texts else (PAD, UNK)
    if config.vocabulary is None:
        words = _by_frequency([Coded(own.codes[train], own.names) for own in texts.values()])
        size = config.vocab_size or DEFAULT_VOCAB_SIZE
    else:
        words = _read_words(Path(config.vocabulary).expanduser())
        size = config.vocab_size or len(words) + len(special)
    vocabulary = tuple(dict.fromkeys([*special, *words]))[:size]
    pool = pool.with_fields(**{name: word_ids(own, vocabulary) for name, own in texts.items()})
    pool = pool.with_preprocessing(vocabulary=vocabulary, sequence_length=texts["x"].codes.shape[1])
    return replace(pool, num_classes=len(vocabulary)) if "y" in texts else pool


def _by_frequency(columns: Sequence[Coded]) -> list[str]:
    """The words that occur, commonest first and ties in alphabetical order."""
    words = Coded.concatenate(columns)
    counts = np.bincount(words.codes[words.codes >= 0], minlength=len(words.names)).tolist()
    ranked = sorted((-count, word) for count, word in zip(counts, words.names, strict=True))
    return [word for count, word in ranked if count]


def _read_words(file: Path) -> list[str]:
    if file.suffix.lower() in (".pck", ".pkl", ".pickle"):
        raise UsageError(
            f"{file} is a pickle, which can run code and is never opened. Give a text file with a "
            "word on each line, or leave --vocabulary out to build one from the training data."
        )
    with reading(file, UnicodeError), open_text(file) as lines:
        words = [line.split(maxsplit=1)[0].lower() for line in lines if line.strip()]
    if not words:
        raise UsageError(f"The vocabulary {file} has no words.")
    return words
