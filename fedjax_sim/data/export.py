"""Writes FederatedData as LEAF's JSON or as Parquet, which the readers can load again."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data import checks, tokens
from fedjax_sim.data.disk import staged
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.data.preprocessing import Preprocessing

_SHARD_VALUES = 2**24  # of `x` in a JSON file, since LEAF reads each file whole
_BLOCK_VALUES = 2**22


def export(data: FederatedData, folder: str | os.PathLike[str], format: str = "leaf") -> None:
    """Writes each split and test set into a folder, which appears whole or not at all.

    Args:
        data: The data to write.
        folder: A new or empty folder.
        format: "leaf" writes train/all_data_0.json and so on, and "parquet" train.parquet.
    """
    check_choice("export format", format, ("leaf", "parquet"))
    checks.refuse_set_aside(data.splits, "export")
    if data.preprocessing.tokenizer in ("words", "subword"):
        raise UsageError(
            "Text from --text_column or --tokenizer is kept as token ids, which no reader could "
            "load again. Keep it as a store, with `data prepare --out`."
        )
    write = _write_leaf if format == "leaf" else _write_parquet
    with staged(Path(folder)) as draft:
        draft.mkdir()
        for name, split in data.splits.items():
            write(draft / name, data, split, data.client_ids)
        unowned = {f"test_sets/{name}": fields for name, fields in data.test_sets.items()}
        if data.server_test is not None:
            unowned["server_test"] = data.server_test
        for name, fields in unowned.items():
            (draft / name).parent.mkdir(exist_ok=True)
            write(draft / name, data, Split(fields, np.array([0, len(fields["y"])])), None)


def _write_leaf(folder: Path, data: FederatedData, split: Split, ids: np.ndarray | None) -> None:
    folder.mkdir()
    names = ["server"] if ids is None else ids.tolist()
    present = np.flatnonzero(split.sizes)
    values = split.offsets[present] * int(np.prod(split.fields["x"].shape[1:]))
    shards = np.split(present, np.flatnonzero(np.diff(values // _SHARD_VALUES)) + 1)
    for number, clients in enumerate(shards):
        head = {"users": [names[i] for i in clients], "num_samples": split.sizes[clients].tolist()}
        if data.groups is not None and ids is not None:
            head["hierarchies"] = data.groups[clients].tolist()
        with open(folder / f"all_data_{number}.json", "w", encoding="utf-8") as file:
            file.write(json.dumps(head).removesuffix("}") + ', "user_data": {')
            for place, client in enumerate(clients):
                examples = _leaf_client(names[client], split.client(client), data.preprocessing)
                file.write(
                    f"{', ' if place else ''}{json.dumps(names[client])}: {json.dumps(examples)}"
                )
            file.write("}}")


def _leaf_client(name: str, rows: Mapping[str, np.ndarray], fitted: Preprocessing) -> Any:
    """One client's examples in the form that LEAF's models read."""
    fields = _decode_text(rows, fitted)
    if fitted.tokenizer == "tweet":
        fields["x"] = [["", "", "", name, tweet, ""] for tweet in fields["x"]]
    elif fitted.tokenizer == "comment":
        special = {word: word.upper() for word in (tokens.PAD, tokens.UNK, tokens.BOS, tokens.EOS)}
        words = fitted.vocabulary or ()
        x, y = (
            [[special.get(words[i], words[i]) for i in row] for row in rows[key].tolist()]
            for key in "xy"
        )
        counted = (rows["y"] != tokens.PADDING).astype(float).tolist()
        labels = [
            {"subreddit": group, "target_tokens": [targets], "count_tokens": [mask]}
            for group, targets, mask in zip(fields["group"], y, counted, strict=True)
        ]
        return {"x": [[chunk] for chunk in x], "y": labels}
    elif rows["x"].dtype == np.uint8 and rows["x"].ndim == 4:
        grey = rows["x"].shape[-1] == 1
        fields["x"] = (rows["x"].reshape(len(rows["x"]), -1) if grey else rows["x"]) / 255
    return {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in fields.items()}


def _decode_text(rows: Mapping[str, np.ndarray], fitted: Preprocessing) -> dict[str, Any]:
    """Replaces token ids by text, and the codes of groups and sensitive values by names."""
    fields: dict[str, Any] = dict(rows)
    if (words := fitted.vocabulary) is not None:
        characters = fitted.tokenizer == "characters"
        for key in "x" if fitted.tokenizer == "tweet" else "xy":
            ids = rows[key].reshape(len(rows[key]), -1).tolist()
            fields[key] = [
                ("" if characters else " ").join(words[i] for i in row if i or characters)
                for row in ids
            ]
    for key, names in (("group", fitted.group_names), ("sensitive", fitted.sensitive_names)):
        if names is not None and key in rows:
            fields[key] = [names[code] for code in rows[key].tolist()]
    return fields


def _write_parquet(stem: Path, data: FederatedData, split: Split, ids: np.ndarray | None) -> None:
    blocks = _arrow_blocks(data, split, ids)
    if (first := next(blocks, None)) is None:
        return
    schema = first.schema
    if data.label_names is not None and pa.types.is_integer(schema.field("y").type):
        label = {"names": data.label_names, "_type": "ClassLabel"}
        described = json.dumps({"info": {"features": {"y": label}}})
        schema = schema.with_metadata({"huggingface": described})
    with pq.ParquetWriter(stem.with_suffix(".parquet"), schema, compression="zstd") as writer:
        for block in itertools.chain([first], blocks):
            writer.write_table(block)


def _arrow_blocks(data: FederatedData, split: Split, ids: np.ndarray | None) -> Iterator[pa.Table]:
    owners = np.repeat(np.arange(len(split.sizes)), split.sizes)
    step = max(1, _BLOCK_VALUES // int(np.prod(split.fields["x"].shape[1:])))
    for start in range(0, len(split), step):
        block = slice(start, start + step)
        rows = {name: column[block] for name, column in split.fields.items()}
        columns = {} if ids is None else {"client": ids[owners[block]]}
        columns |= _decode_text(rows, data.preprocessing)
        if data.groups is not None and ids is not None and data.server_test is None:
            columns.setdefault("group", data.groups[owners[block]])
        yield pa.table({name: _arrow(column) for name, column in columns.items()})


def _arrow(column: Any) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return pa.array(column)
    nested = pa.array(np.asarray(column).ravel())
    for size in column.shape[:0:-1]:
        nested = pa.FixedSizeListArray.from_arrays(nested, size)
    return nested
