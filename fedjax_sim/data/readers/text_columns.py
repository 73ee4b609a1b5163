"""Reads the raw text in a table: texts to classify or to predict, or prompts and responses."""

from collections.abc import Sequence
from typing import NamedTuple

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig, parse_names
from fedjax_sim.data.tables.table import Table
from fedjax_sim.data.tables.texts import joined
from fedjax_sim.data.texts import Texts, to_predict

USUAL_TEXT, USUAL_PROMPT, USUAL_RESPONSES = "text", "prompt", ("response", "completion")


class TextColumns(NamedTuple):
    """The columns that make up the text or the prompt, and that of the response."""

    text: tuple[str, ...]
    response: str | None


def expected_names(config: DataConfig) -> list[str]:
    """The names that such columns may have in a header."""
    text = parse_names(config.text_column) or [USUAL_TEXT, USUAL_PROMPT, *USUAL_RESPONSES]
    return [*text, *parse_names(config.response_column)]


def find(table: Table, config: DataConfig, has_label: bool) -> TextColumns:
    """The columns that the settings name, or else those with the usual names."""
    response = None
    if config.response_column:
        response = table.require(config.response_column, flag="response_column")
    elif not has_label and table.find(USUAL_PROMPT) and config.text_column in (None, USUAL_PROMPT):
        response = table.find(*USUAL_RESPONSES)
    if config.text_column is None:
        usual = (USUAL_PROMPT,) if response else (USUAL_TEXT, USUAL_PROMPT)
        text: tuple[str, ...] = (table.require(*usual, flag="text_column"),)
    else:
        text = _listed(table, config.text_column)
    if response in text:
        raise UsageError(f"--text_column has the response {response!r}, which would give it away.")
    return TextColumns(text, response)


def read(table: Table, columns: TextColumns, has_label: bool) -> dict[str, Texts]:
    """The field "x", and "y" too unless the table `has_label`."""
    # The space between a prompt and its response is part of one of them.
    texts = joined(table, columns.text, trim=columns.response is None)
    _require_text(table, columns.text[0], texts)
    if columns.response is None:
        return {"x": Texts(texts)} if has_label else to_predict(texts)
    responses = joined(table, [columns.response], trim=False)
    _require_text(table, columns.response, responses)
    return {"x": Texts(texts), "y": Texts(responses)}


def _listed(table: Table, setting: str) -> tuple[str, ...]:
    names = [setting] if table.find(setting) else parse_names(setting)
    return tuple(table.require(name, flag="text_column") for name in names)


def _require_text(table: Table, name: str, texts: Sequence[str]) -> None:
    if (row := next((row for row, text in enumerate(texts) if not text.strip()), None)) is not None:
        raise UsageError(f"{table.where(row)}: {name!r} is empty. Fill it in, or remove the row.")
