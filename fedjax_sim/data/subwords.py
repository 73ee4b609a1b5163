"""A checkpoint's own tokenizer: read from its folder, and kept whole in the preprocessing."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import checkpoint_folder, import_extra
from fedjax_sim.data.files import read_json_object, reading

_MAIN_FILES = ("tokenizer.json", "vocab.txt", "merges.txt")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_BATCH = 4096  # texts; the library's record of each is many times the size of its ids
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class SavedTokenizer(NamedTuple):
    """What a checkpoint's folder says about its tokenizer.

    Attributes:
        definition: The content of a tokenizer.json that neither pads nor truncates.
        end_id: The token that ends a text, if there is one.
        vocabulary: The text of each of the model's ids.
        positions: The most tokens that the model takes, where the folder tells.
    """

    definition: str
    end_id: int | None
    vocabulary: tuple[str, ...]
    positions: int | None


class Subwords:
    """Cuts texts into the ids of the tokenizer with this `definition`."""

    def __init__(self, definition: str, end_id: int | None) -> None:
        self._tokenizer, self.end = _parsed(definition), end_id
        self.opening, self.closing = _special_ids(self._tokenizer)

    def encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Each text's ids, without those that open and close it."""
        for start in range(0, len(texts), _BATCH):
            batch = list(texts[start : start + _BATCH])
            try:
                encoded = self._tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            except Exception as error:  # the library raises no narrower type
                raise UsageError(f"The tokenizer fails on one of the texts: {error}") from error
            yield from (one.ids for one in encoded)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids))


def read(path: Path) -> SavedTokenizer:
    """Reads a checkpoint's folder, or a tokenizer.json with the files that lie beside it."""
    if not path.exists():
        raise UsageError(f"--tokenizer: there is no file or folder {path}.")
    folder = path if path.is_dir() else path.parent
    settings, special, model = (
        read_json_object(file) if (file := folder / name).exists() else {}
        for name in _SETTINGS_FILES
    )
    file, library = _main_file(path), import_extra("tokenizers")
    with reading(file, Exception):  # the library raises no narrower type
        tokenizer = library.Tokenizer.from_str(_definition(file, settings))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None  # or a text would get other ids each time
        size = max(max(tokenizer.get_vocab().values()) + 1, int(model.get("vocab_size", 0)))
        words = tokenizer.decode_batch([[i] for i in range(size)], skip_special_tokens=False)
        end_id = _end_id(tokenizer, special | settings, model)
        return SavedTokenizer(tokenizer.to_str(), end_id, tuple(words), _positions(settings, model))


def download(name: str) -> Path:
    """The folder of the tokenizer of a checkpoint, which may be on the Hugging Face Hub."""
    lists = (["tokenizer.json"], ["vocab.txt"], ["merges.txt", "vocab.json"])
    return checkpoint_folder(name, *([*one, *_SETTINGS_FILES] for one in lists))


def files(path: str | None) -> list[Path]:
    """The files that `read` may use, which a cached copy of tokenized text depends on."""
    if path is None:
        return []
    given = Path(path).expanduser()
    folder = given if given.is_dir() else given.parent
    names = (*_MAIN_FILES, "vocab.json", *_SETTINGS_FILES)
    return [file for file in (given, *(folder / name for name in names)) if file.is_file()]


def _main_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _MAIN_FILES:
        if (path / name).exists():
            return path / name
    raise UsageError(
        f"{path} has no tokenizer: no tokenizer.json, vocab.txt, or vocab.json with merges.txt."
    )


def _definition(file: Path, settings: dict[str, Any]) -> str:
    """The tokenizer as JSON. Older checkpoints have only BERT's or GPT-2's lists of tokens."""
    library = import_extra("tokenizers")
    if file.name == "vocab.txt":
        return library.BertWordPieceTokenizer(
            str(file),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        ).to_str()
    if file.name != "merges.txt":
        return file.read_text(encoding="utf-8-sig")
    spaced = settings.get("add_prefix_space", False)
    bpe = library.ByteLevelBPETokenizer(str(file.with_name("vocab.json")), str(file), spaced)
    special = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
    ids = {token: found for token in special if (found := bpe.token_to_id(token)) is not None}
    bpe.add_special_tokens(list(ids))
    if "<mask>" in ids:  # RoBERTa
        bpe.post_processor = library.processors.RobertaProcessing(
            ("</s>", ids["</s>"]), ("<s>", ids["<s>"]), add_prefix_space=spaced
        )
    return bpe.to_str()


def _end_id(tokenizer: Any, settings: dict[str, Any], model: dict[str, Any]) -> int | None:
    named, numbered = settings.get("eos_token"), model.get("eos_token_id")
    named = named.get("content") if isinstance(named, dict) else named
    candidates = [
        named and tokenizer.token_to_id(named),
        *_special_ids(tokenizer)[1][-1:],
        *(numbered if isinstance(numbered, list) else [numbered]),
        *map(tokenizer.token_to_id, _USUAL_ENDS),
    ]
    size = tokenizer.get_vocab_size()
    return next((one for one in candidates if isinstance(one, int) and 0 <= one < size), None)


def _positions(settings: dict[str, Any], model: dict[str, Any]) -> int | None:
    positions = model.get("n_positions") or model.get("max_position_embeddings")
    if positions and "roberta" in model.get("model_type", ""):
        return positions - 2  # its positions start at 2
    return positions or (int(settings.get("model_max_length") or 0) or None)


def _special_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after every text."""
    encoded = tokenizer.encode(f"{tokenizer.id_to_token(0)} a")  # any text that has a token
    own = [place for place, text in enumerate(encoded.sequence_ids) if text is not None]
    return encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]


@lru_cache(maxsize=2)
def _parsed(definition: str) -> Any:
    library = import_extra("tokenizers")
    with reading("the recorded tokenizer", Exception):
        return library.Tokenizer.from_str(definition)
