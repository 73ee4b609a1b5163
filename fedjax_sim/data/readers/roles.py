"""From a Table to a Pool: which column is the client, which the label, and which are features."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical, as_numbers
from fedjax_sim.data.config import DataConfig, NewDataConfig, parse_names
from fedjax_sim.data.features import Feature, FeatureColumns
from fedjax_sim.data.files import PART_NAMES
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.readers import text_columns
from fedjax_sim.data.readers.ids import id_columns, read_ids
from fedjax_sim.data.tables import cells, dates, recordings, totals
from fedjax_sim.data.tables.features import numeric_columns, read_features
from fedjax_sim.data.tables.table import Table

IMPUTE = "Fill it in, or pass --impute=mean, median or zero."
_FILL_IN = "Fill it in, or remove the row."
_FEW_CATEGORIES = 20


@dataclass(frozen=True)
class DefaultColumns:
    """The names to try for the client and label columns, where no setting names them."""

    client: tuple[str, ...] = ("client",)
    label: tuple[str, ...] = ("y",)

    def overridden_by(self, config: DataConfig) -> "DefaultColumns":
        """These names, with `client_column` and `label_column` in their place where set."""
        return DefaultColumns(
            (config.client_column,) if config.client_column else self.client,
            (config.label_column,) if config.label_column else self.label,
        )


def header_names(config: DataConfig, defaults: DefaultColumns) -> list[str]:
    """The column names that identify a text file's header line, the client's first."""
    defaults = defaults.overridden_by(config)
    others = parse_names(config.columns) + parse_names(config.categorical_columns)
    if isinstance(config, NewDataConfig):
        others += [feature.column for feature in config.features or ()]
    others += parse_names(config.label_column) + parse_names(config.audio_column)
    others += text_columns.expected_names(config) if config.reads_text else []
    return [*defaults.client, *defaults.label, *others]


def named_column(table: Table, name: str, flag: str, config: DataConfig) -> str | None:
    """The column that the setting `flag` names. Only new data for a trained model may lack it."""
    return table.find(name) if isinstance(config, NewDataConfig) else table.require(name, flag=flag)


def with_clients(table: Table, name: str) -> Table:
    """Returns `table` with the column `name` as its clients. No cell may be empty."""
    clients = cells.categories(table, name)
    cells.require_values(table, name, clients, _FILL_IN)
    return replace(table, clients=clients)


def to_pool(
    table: Table, config: DataConfig, defaults: DefaultColumns, folder: Path = Path()
) -> Pool:
    """Reads the table's examples. Without a client column, `table.clients` is used.

    Paths in the table are relative to `folder`.
    """
    defaults = defaults.overridden_by(config)
    client = table.find(*defaults.client)
    if not config.literal_cells:
        known = config.features or () if isinstance(config, NewDataConfig) else ()
        remedy = "Remove the row, or pass --literal_cells if it is an example."
        names = text_columns.expected_names(config) if config.reads_text else []
        prose = [table.find(name) for name in (*names, config.audio_column)]
        totals.refuse_totals(table, client, {c for f in known for c in f.known}, remedy, prose)
    if client:
        table = with_clients(table, client)
    if config.reads_text:
        return _text_pool(table, config, defaults, client)
    labels = _label_columns(table, config, defaults)
    if config.audio_column:
        name = table.require(config.audio_column, flag="audio_column")
        x = recordings.read_column(table, name, folder)
        pool = _raw_pool(table, config, client, labels, {"x": x}, [name])
        return pool.with_preprocessing(audio_column=name)
    dropped = {table.find(name) for name in parse_names(config.drop_columns)}
    split = _split_column(table, config)
    candidates = [name for name in table.columns if name not in {client, *labels, split, *dropped}]
    has_arrays = not all(cells.is_scalar(table.columns[name]) for name in candidates)
    extras = _attribute_columns(table, config, candidates if has_arrays else ())
    candidates = [name for name in candidates if name not in extras.values()]
    declared = {
        named_column(table, name, "categorical_columns", config)
        for name in parse_names(config.categorical_columns)
    }
    ids = [name for name in id_columns(table, config) if name not in (client, *labels)]
    if unused := [name for name in ids if name in candidates and name not in declared]:
        candidates = [name for name in candidates if name not in unused]
    if fitted := _fitted_features(table, config, has_arrays):
        chosen, notes = numeric_columns(table, fitted), table.notes
    else:
        if not (config.columns or has_arrays):
            table, candidates = _without_dates(table, candidates, declared, config)
        chosen, notes = _feature_columns(table, config, candidates, dropped, labels)
        if unused and not (config.columns or has_arrays):
            notes += (f"Left out as ids, unless --columns lists them: {', '.join(unused[:10])}.",)
    undeclared = [
        name
        for name in (*chosen, *labels)
        if name not in declared and cells.is_scalar(table.columns[name])
    ]
    usual = config.usual_decimal if isinstance(config, NewDataConfig) else None
    table = cells.with_plain_numbers(table, undeclared, config.decimal, usual)
    fields = {
        "x": read_features(table, fitted) if fitted else _inputs(table, chosen, declared, config),
        "y": _labels(table, labels, declared, config),
        **{role: _required_categories(table, name) for role, name in extras.items()},
    }
    pool = Pool(
        fields,
        table.clients,
        ids=read_ids(table, [name for name in ids if name not in extras.values()]),
        preprocessing=Preprocessing(
            label_names=table.class_names.get(labels[0]) if len(labels) == 1 else None,
            decimal=table.decimal,
            encoding=config.encoding,
            layouts=_layouts(config, labels, chosen),
        ),
        notes=notes,
    )
    return pool if split is None else _with_split(pool, table, split, config)


def _text_pool(
    table: Table, config: DataConfig, defaults: DefaultColumns, client: str | None
) -> Pool:
    """Reads raw text. Without a label, its own tokens are predicted."""
    has_label = not config.response_column and config.task != "next_token"
    if config.task is None and config.label_column is None:
        has_label = has_label and table.find(*defaults.label) is not None
    elif config.label_column and not has_label:
        raise UsageError("--label_column has no effect with --task=next_token.")
    labels = _label_columns(table, config, defaults) if has_label else []
    columns = text_columns.find(table, config, has_label)
    if both := [name for name in labels if name in columns.text]:
        raise UsageError(f"--text_column has the label {both[0]!r}, which would give it away.")
    if columns.response and not config.response_column:
        note = f"Only the tokens of {columns.response} are predicted, after each prompt."
        table = replace(table, notes=(*table.notes, note))
    elif not labels and config.task is None and columns.response is None:
        note = "No --label_column is given, so the text's own tokens are predicted."
        table = replace(table, notes=(*table.notes, note))
    fields = text_columns.read(table, columns, has_label)
    pool = _raw_pool(table, config, client, labels, fields, columns.text, columns.response)
    return pool.with_preprocessing(text_columns=columns.text, response_column=columns.response)


def _raw_pool(
    table: Table,
    config: DataConfig,
    client: str | None,
    labels: list[str],
    fields: dict[str, Any],
    inputs: Sequence[str],
    response: str | None = None,
) -> Pool:
    """Adds all other roles to the `fields` of text or recordings from the columns `inputs`."""
    if nested := [name for name in labels if not cells.is_scalar(table.columns[name])]:
        raise UsageError(f"{nested[0]!r} in {table.origin} holds lists. Give each label a column.")
    split, extras = _split_column(table, config), _attribute_columns(table, config, ())
    used = {client, split, *labels, *inputs, response, *extras.values()}
    fields = fields | {role: _required_categories(table, name) for role, name in extras.items()}
    notes = table.notes
    if labels:
        declared = {table.find(name) for name in parse_names(config.categorical_columns)}
        numbers = [name for name in labels if name not in declared]
        usual = config.usual_decimal if isinstance(config, NewDataConfig) else None
        table = cells.with_plain_numbers(table, numbers, config.decimal, usual)
        fields["y"] = _labels(table, labels, declared, config)
    if unused := [name for name in table.columns if name not in used]:
        notes += (f"Columns that are not used: {', '.join(unused[:10])}.",)
    pool = Pool(
        fields,
        table.clients,
        ids=read_ids(table, [name for name in id_columns(table, config) if name not in used]),
        preprocessing=Preprocessing(
            label_names=table.class_names.get(labels[0]) if len(labels) == 1 else None,
            decimal=table.decimal,
            encoding=config.encoding,
            layouts=_layouts(config, [*labels, response or ""], inputs),
        ),
        notes=notes,
    )
    return pool if split is None else _with_split(pool, table, split, config)


def _layouts(
    config: DataConfig, labels: Sequence[str], features: Sequence[str]
) -> tuple[tuple[str, ...], ...] | None:
    """The columns of new rows without a header: all, all but the labels, or only the features."""
    if not (names := parse_names(config.column_names)):
        return None
    unlabelled = (name for name in names if name not in labels)
    return tuple(names), tuple(unlabelled), tuple(name for name in names if name in features)


def _without_dates(
    table: Table, candidates: list[str], declared: set[str | None], config: DataConfig
) -> tuple[Table, list[str]]:
    """The table with a note on its columns of dates, and the `candidates` that are none."""
    undeclared = [name for name in candidates if name not in declared]
    for name in () if config.literal_cells else undeclared:
        dates.refuse_serials(table, name)
    if not (days := [name for name in undeclared if dates.holds_dates(table, name)]):
        return table, candidates
    note = (
        f"Left out as dates, unless --columns lists them: {', '.join(days[:10])}. "
        f"--split_by={shlex.quote(days[0])} tests on the latest."
    )
    return replace(table, notes=(*table.notes, note)), [n for n in candidates if n not in days]


def _label_columns(table: Table, config: DataConfig, defaults: DefaultColumns) -> list[str]:
    """The label's column, or the several that `label_column` lists."""
    listed = parse_names(config.label_column)
    if len(listed) < 2 or table.find(*defaults.label):
        return [table.require(*defaults.label, flag="label_column")]
    return list(dict.fromkeys(table.require(name, flag="label_column") for name in listed))


def _attribute_columns(
    table: Table, config: DataConfig, beside_arrays: Collection[str]
) -> dict[str, str]:
    """The columns of the fields "group" and "sensitive", where the table has such columns.

    Beside an array `x`, a column of either name cannot be a feature, and needs no setting.
    """
    columns = {
        "group": config.group_column
        and named_column(table, config.group_column, "group_column", config),
        "sensitive": config.sensitive_column
        and table.require(config.sensitive_column, flag="sensitive_column"),
    }
    return {role: name or role for role, name in columns.items() if name or role in beside_arrays}


def _feature_columns(
    table: Table,
    config: DataConfig,
    candidates: list[str],
    dropped: set[str | None],
    labels: list[str],
) -> tuple[list[str], tuple[str, ...]]:
    """Chooses the columns of `x`. Also returns the table's notes, with one on unused columns."""
    chosen = [table.require(name, flag="columns") for name in parse_names(config.columns)]
    if both := [name for name in labels if name in chosen]:
        raise UsageError(f"--columns has the label {both[0]!r}, which would give the answer away.")
    notes = table.notes
    arrays = [name for name in candidates if not cells.is_scalar(table.columns[name])]
    if not chosen and arrays:
        preferred = table.find("x", "image", "pixels")
        chosen = [preferred] if preferred in arrays else arrays
        if unused := [name for name in candidates if name not in chosen]:
            notes += (f"The input is {chosen[0]!r}. Not used: {', '.join(unused[:10])}.",)
    chosen = [name for name in dict.fromkeys(chosen) if name not in dropped] or candidates
    if not chosen:
        hint = notes or ("--columns can list a column that has another role, such as a date.",)
        raise UsageError(" ".join((f"{table.origin} has no column left to be a feature.", *hint)))
    return chosen, notes


def _fitted_features(table: Table, config: DataConfig, has_arrays: bool) -> tuple[Feature, ...]:
    """The training data's features, if the table is new data that must have their columns."""
    features = config.features or () if isinstance(config, NewDataConfig) else ()
    # A column of arrays can stand for the features only where encoding changes none of them.
    unchanged = all(feature == Feature(feature.column) for feature in features)
    named = table.find(*(feature.column for feature in features[:1]))
    is_matrix = has_arrays and not (named and cells.is_scalar(table.columns[named]))
    return () if unchanged and is_matrix else features


def _split_column(table: Table, config: DataConfig) -> str | None:
    if config.split_by == "group" and config.group_column:
        return named_column(table, config.group_column, "group_column", config)
    if config.split_by not in (None, "example", "client", "order"):
        return named_column(table, str(config.split_by), "split_by", config)
    name = table.find("split")
    if name and cells.is_scalar(table.columns[name]) and _parts(cells.categories(table, name)):
        return name
    return None


def _parts(values: Categorical) -> dict[str, int]:
    """The part that each value names, for those that are words such as train and test."""
    return {name: PART_NAMES[name.lower()] for name in values.names if name.lower() in PART_NAMES}


def _with_split(pool: Pool, table: Table, name: str, config: DataConfig) -> Pool:
    if not config.literal_cells and config.split_by != "group":
        dates.refuse_serials(table, name)
        if dates.holds_dates(table, name):
            cells.require_values(table, name, days := dates.days(table, name), _FILL_IN)
            return replace(pool, split_keys=Categorical.of(days), keys_are_days=True)
    values = _required_categories(table, name)
    if not (named := _parts(values)):
        return replace(pool, split_keys=values)
    # To split such a column at random would put rows marked test into training.
    if ((parts := values.lookup(named)) < 0).any():
        row = int(parts.argmin())
        raise UsageError(
            f"{table.where(row)}: {name!r} names the splits, and "
            f"{values.names[values.codes[row]][:80]!r} is not train, val or test."
        )
    return replace(pool, parts=parts.astype(np.int8))


def _required_categories(table: Table, name: str) -> Categorical:
    column = cells.categories(table, name)
    cells.require_values(table, name, column, _FILL_IN)
    return column


def _labels(
    table: Table, names: list[str], declared: set[str | None], config: DataConfig
) -> np.ndarray | Categorical:
    labels: np.ndarray | Categorical
    if len(names) > 1:
        columns = {
            one: cells.numbers(table, one, "Several labels must be numbers.") for one in names
        }
        for one, column in columns.items():
            cells.require_values(table, one, column, _FILL_IN)
        return np.stack(list(columns.values()), axis=1)
    if (name := names[0]) in declared:
        return _required_categories(table, name)
    if not cells.is_scalar(table.columns[name]):
        labels = as_numbers(table.columns[name][:], name)
    elif config.task == "regression":
        labels = cells.numbers(table, name)
    else:
        literal = bool(config.literal_cells)
        labels = cells.numbers_or_categories(table, name, literal=literal, is_label=True)
    cells.require_values(table, name, labels, _FILL_IN)
    return labels


def _inputs(
    table: Table, names: Sequence[str], declared: set[str | None], config: DataConfig
) -> Any:
    tensors = [name for name in names if not cells.is_scalar(table.columns[name])]
    if tensors and len(names) > 1:
        raise UsageError(
            f"The column {tensors[0]!r} of {table.origin} holds lists or images, so it must be the "
            f"only input. Choose among {', '.join(names[:10])} with --columns."
        )
    if tensors:
        x = table.columns[tensors[0]]
        if isinstance(x, np.ndarray):
            x = as_numbers(x, tensors[0])
            if config.impute is None and x.dtype.kind == "f":
                cells.require_values(table, tensors[0], x, IMPUTE)
        return x
    columns: dict[str, np.ndarray | Categorical] = {}
    days = frozenset(n for n in names if n not in declared and dates.holds_dates(table, n))
    for name in names:
        if name in declared:
            columns[name] = cells.categories(table, name)
        elif name in days:
            columns[name] = dates.days(table, name)
        else:
            columns[name] = cells.numbers_or_categories(
                table, name, literal=bool(config.literal_cells)
            )
        column = columns[name]
        if config.impute is None:
            cells.require_values(table, name, column, IMPUTE)
        distinct = (
            len(column.names) if isinstance(column, Categorical) and name not in declared else 0
        )
        if distinct > max(_FEW_CATEGORIES, len(table) // 2):
            raise UsageError(
                f"The column {name!r} of {table.origin} has {distinct:,} different texts in "
                f"{len(table):,} rows, like an id or free text. Leave it out with --drop_columns, "
                "list it in --categorical_columns, or train on its words with --text_column."
            )
    return FeatureColumns(columns, table.origin, days)
