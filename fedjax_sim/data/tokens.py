"""Text as tokens: LEAF's alphabet, and the tokenizers for tweets, comments and any words."""

import html
import re
import string
import unicodedata
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from fedjax_sim.data.columns import Categorical

PADDING, UNKNOWN = 0, 1  # their ids in every vocabulary of words
NO_TOKEN = -1  # with a checkpoint's tokenizer: padding, and a target that does not count
PAD, UNK, BOS, EOS = "<pad>", "<unk>", "<bos>", "<eos>"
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
# Thai, Japanese and Chinese have no spaces between words, so each character is a token.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_LETTER = (
    f"(?:[^\\W{_UNSPACED}]|[\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff])"  # with marks
)
_WORD = re.compile(rf"{UNK}|{_LETTER}+(?:'{_LETTER}+)*|\S")


def character_ids(text: str) -> np.ndarray:
    """Each character's index in ALPHABET. Other characters get the last index, as in LEAF."""
    table = np.full(128, len(ALPHABET) - 1, np.uint8)
    table[list(ALPHABET.encode())] = np.arange(len(ALPHABET))
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    return table[np.minimum(points, 127)]


def tweet_words(tweet: str) -> list[str]:
    """Tokenizes a tweet as LEAF does, but in lower case to match GloVe's word list."""
    return _TWEET_TOKEN.findall(unicodedata.normalize("NFC", tweet).replace("\u2019", "'").lower())


def plain_words(text: str) -> list[str]:
    """Tokenizes text of any language into lower-case words and single signs.

    >>> plain_words("It's 5 €, Zoë!")
    ["it's", '5', '€', ',', 'zoë', '!']
    """
    return _WORD.findall(unicodedata.normalize("NFC", text).replace("\u2019", "'").lower())


def comment_words(comment: str) -> list[str]:
    """Tokenizes a comment in lower-case ASCII, with placeholders for links and names."""
    # Removing a typographic apostrophe would make "it's" and "its" one word.
    plain = " ".join(html.unescape(comment).replace("\u2019", "'").split())
    plain = plain.encode("ascii", "ignore").decode().lower()
    for pattern, placeholder in _PLACEHOLDERS:
        plain = pattern.sub(placeholder, plain)
    return _COMMENT_TOKEN.findall(plain)


def comment_chunks(words: Sequence[str], length: int) -> list[tuple[list[str], list[str]]]:
    """Cuts a comment into (inputs, targets) of up to `length` tokens, shifted by one."""
    inputs, targets = [BOS, *words], [*words, EOS]
    return [
        (inputs[at : at + length], targets[at : at + length])
        for at in range(0, len(inputs), length)
    ]


def code_words(examples: Iterable[Sequence[str]], length: int) -> Categorical:
    """The first `length` words of each example, [examples, length], padded on the right."""
    index: dict[str, int] = {}
    codes, padding = array("i"), [-1] * length
    for words in examples:
        codes.extend([index.setdefault(word, len(index)) for word in words[:length]])
        codes.extend(padding[len(words) :])
    return Categorical(np.frombuffer(codes, np.int32).reshape(-1, length), tuple(index))


def word_ids(words: Categorical, vocabulary: Sequence[str]) -> np.ndarray:
    """Each word's index in `vocabulary`. Other words get UNKNOWN, and empty places PADDING."""
    return words.lookup({word: i for i, word in enumerate(vocabulary)}, UNKNOWN, PADDING)
