"""UCI's Heart Disease: four hospitals, and whether a patient has the disease."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig, NewDataConfig, parse_names
from fedjax_sim.data.features import Feature, encode
from fedjax_sim.data.files import stem, suffix
from fedjax_sim.data.parts import SERVER, TEST, TRAIN
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import discovery, formats, roles
from fedjax_sim.data.tables import cells, csv
from fedjax_sim.data.tables.table import Table

_COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"),
    *("slope", "ca", "thal", "num"),
)
_CATEGORICAL = ("cp", "restecg", "slope", "thal")
# FLamby (Ogier du Terrail et al. 2022) leaves out the three columns that are mostly missing.
_FLAMBY_FEATURES = (
    *map(Feature, ("age", "sex", "trestbps", "chol", "fbs", "thalach", "exang", "oldpeak")),
    Feature("cp", ("2", "3", "4"), reference="1"),
    Feature("restecg", ("1", "2"), reference="0"),
)
_FLAMBY = ("flamby", "flamby_pooled")
_FLAMBY_TRAIN_FRACTION, _FLAMBY_SEED = 0.66, 43


def read(path: Path, config: DataConfig) -> Pool:
    """Reads processed.HOSPITAL.data for each hospital. FLamby's variants also split them."""
    check_choice("--variant of heart", config.variant or "full", ("full", *_FLAMBY))
    found = discovery.find(path, config, uci=lambda file: file.name.startswith("processed."))
    files = [file for file, _ in found.sources]
    if found.format != "uci" and suffix(files[0]) not in (*csv.SUFFIXES, *csv.TEXT_SUFFIXES):
        return formats.read_any(path, config)
    is_flamby = config.variant in _FLAMBY
    if is_flamby:
        formats.refuse_table_settings(config, path)
        config = replace(config, columns=",".join(one.column for one in _FLAMBY_FEATURES))
    pool = join((file, _read_file(file, config).in_part(part)) for file, part in found.sources)
    layouts = pool.preprocessing.layouts or (_COLUMNS, _COLUMNS[:-1])
    pool = pool.with_notes(*found.notes).with_preprocessing(layouts=layouts)
    if is_flamby and len(pool) and not isinstance(config, NewDataConfig):
        return _as_in_flamby(pool, by_hospital=config.variant == "flamby")
    return pool


def _read_file(file: Path, config: DataConfig) -> Pool:
    table, *_ = formats.tables_in(file, config, ("client", *_COLUMNS), headerless=_COLUMNS)
    if config.variant in _FLAMBY:
        table = _complete_rows(table, parse_names(config.columns))
    # One hospital writes 1.0 where the others write 1.
    columns = {name: _plain(table, name) for name in map(table.require, _CATEGORICAL)}
    stages = cells.numbers(table, label := table.require("num"))
    columns[label] = np.where(np.isnan(stages), np.nan, stages > 0)
    hospital = re.sub(r"^processed\.", "", stem(file))
    clients = Categorical.runs([hospital], [len(table)])
    table = replace(table, columns={**table.columns, **columns}, clients=clients)
    for name in parse_names(config.drop_columns):
        roles.named_column(table, name, "drop_columns", config)
    declared = ",".join([*parse_names(config.categorical_columns), *_CATEGORICAL])
    config = replace(config, categorical_columns=declared)
    return roles.to_pool(table, config, roles.DefaultColumns(label=(label,)))


def _plain(table: Table, name: str) -> pa.Array:
    return pa.array(cells.numbers(table, name), from_pandas=True).cast(pa.string())


def _complete_rows(table: Table, names: list[str]) -> Table:
    values = [cells.numbers(table, table.require(name)) for name in names]
    complete = ~np.isnan(values).any(axis=0)
    assert table.lines is not None
    note = f"Left out {np.sum(~complete)} rows of {Path(table.origin).name} that lack a value."
    return replace(
        table,
        columns={name: pc.filter(column, complete) for name, column in table.columns.items()},
        lines=table.lines[complete],
        notes=table.notes + (note,) * (not complete.all()),
    )


def _as_in_flamby(pool: Pool, *, by_hospital: bool) -> Pool:
    """Splits each hospital, may standardize it by itself, and gives the server all test rows."""
    assert pool.clients is not None
    if pool.parts is not None:
        raise UsageError("--variant=flamby makes its own split, and this data comes split.")
    x, y = encode(_FLAMBY_FEATURES, pool.fields["x"]).astype(np.float64), pool.fields["y"]
    parts, standardized = np.full(len(pool), TRAIN, np.int8), np.empty_like(x)
    for code in np.unique(pool.clients.codes):
        rows = np.flatnonzero(pool.clients.codes == code)
        if len(rows) < 4:
            raise UsageError(f"{pool.clients.names[code]} has too few complete rows to be split.")
        parts[rows[_test_rows(y[rows])]] = TEST
        mean, std = _moments(x[rows[parts[rows] == TRAIN]])
        standardized[rows] = (x[rows] - mean) / std
    # All inputs get the pooled scaling on the device, which is right for the server's test set and
    # for new patients. So the hospitals' rows are stored with its inverse applied.
    mean, std = _moments(x[parts == TRAIN])
    fields = {"x": (standardized * std + mean if by_hospital else x).astype(np.float32), "y": y}
    server = Pool({"x": x[parts == TEST].astype(np.float32), "y": y[parts == TEST]})
    hospitals = replace(pool, fields=fields, parts=parts)
    pool = join([("the hospitals", hospitals), ("the server", server.in_part(SERVER))])
    fitted = replace(pool.preprocessing, features=_FLAMBY_FEATURES)
    return replace(pool, preprocessing=fitted.with_scaling(1 / std, -mean / std))


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    std = x.std(axis=0, ddof=1)
    return x.mean(axis=0), np.where(std > 0, std, 1.0)


def _test_rows(y: np.ndarray) -> np.ndarray:
    """The rows that scikit-learn's `train_test_split` holds out with FLamby's settings."""
    rng, count = np.random.RandomState(_FLAMBY_SEED), len(y)
    num_train = math.floor(_FLAMBY_TRAIN_FRACTION * count)
    classes = [np.flatnonzero(y == label) for label in (0, 1)]
    if min(map(len, classes)) <= 2:  # too few to stratify
        return rng.permutation(count)[: count - num_train]
    healthy = round(num_train * len(classes[0]) / count)
    trained = zip(classes, (healthy, num_train - healthy), strict=True)
    return np.concatenate([rng.permutation(rows)[size:] for rows, size in trained])
