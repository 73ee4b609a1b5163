"""UCI Adult. Its clients are FCFL's (Cui et al. 2021): those with a doctorate, and the rest."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig, parse_names
from fedjax_sim.data.files import suffix
from fedjax_sim.data.parts import SERVER, TRAIN
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import discovery, formats, roles
from fedjax_sim.data.tables import cells, csv

_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)
_CATEGORICAL = (
    *("workclass", "education", "marital-status", "occupation"),
    *("relationship", "race", "sex", "native-country"),
)
_PROTECTED = {"race": "White", "sex": "Female"}  # the value that FCFL numbers 1


def read(path: Path, config: DataConfig) -> Pool:
    """Reads adult.data, and adult.test as the official test set if it is there."""
    check_choice("--variant of adult", config.variant or "full", ("full", "fcfl"))
    found = discovery.find(
        path, config, uci=lambda file: bool(re.match(r"adult\.(data|test)", file.name))
    )
    if found.format != "uci" and suffix(found.sources[0].file) not in (*csv.SUFFIXES, ".txt"):
        return formats.read_any(path, config)
    files = [file for file, _ in found.sources]
    tests = [len(files) > 1 and "test" in file.name for file in files]
    pool = join(
        (file, _read_file(file, config).in_part(SERVER if test else TRAIN))
        for file, test in zip(files, tests, strict=True)
    )
    sensitive = pool.fields.get("sensitive")
    if sensitive and (value := _PROTECTED.get(str(config.sensitive_column).lower())):
        pool = pool.with_fields(sensitive=sensitive.lookup({value: 1}, other=0))
        return pool.with_preprocessing(sensitive_names=(f"not {value}", value))
    return pool


def _read_file(file: Path, config: DataConfig) -> Pool:
    (table,) = formats.tables_in(file, config, ("client", *_COLUMNS), headerless=_COLUMNS)
    income = table.require("income", "class", "salary")
    columns = dict(table.columns)
    columns[income] = pc.utf8_rtrim(cells.text(table, income), ".")  # as the test file has them
    table = replace(table, columns=columns)
    if (invalid := ~np.isin(columns[income].to_pylist(), ("<=50K", ">50K"))).any():
        raise UsageError(f"{table.where(int(invalid.argmax()))}: the income must be <=50K or >50K.")
    if config.client_column:
        roles.named_column(table, config.client_column, "client_column", config)
    education = cells.categories(table, table.require("education"))
    clients = Categorical(education.lookup({"Doctorate": 0}, 1, 1), ("doctorate", "other"))
    for name in parse_names(config.drop_columns):
        roles.named_column(table, name, "drop_columns", config)
    if config.variant == "fcfl" and config.columns is None:
        hidden = table.find(config.sensitive_column), table.find(config.label_column)
        chosen = [name for name in _CATEGORICAL if table.find(name) not in hidden]
        config = replace(config, columns=",".join(chosen))
    imputing = config.impute is not None
    # The published files lack only categories, as "?". With imputing on, those become all zeros.
    declared = [*parse_names(config.categorical_columns), income]
    config = replace(config, impute="zero", categorical_columns=",".join(declared))
    table = replace(table, clients=clients)
    pool = roles.to_pool(table, config, roles.DefaultColumns(label=(income,)))
    for name, column in pool.fields["x"].columns.items():
        if not imputing and not isinstance(column, Categorical):
            cells.require_values(table, name, column, roles.IMPUTE)
    return pool
