"""Values of tables that are easily misread, in CSV files and workbooks."""

from datetime import date, datetime

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.readers.device_table import read_devices


def load(path, **settings):
    return load_data(
        "custom", path, **{"split": "1", "standardize": False, "cache": False} | settings
    )


def column(data, name="x", split="train"):
    return data.splits[split].fields[name].tolist()


@pytest.fixture
def table(write):
    """Writes the columns as a CSV file. The client, `v` and `y` have defaults."""

    def table(**given):
        count = len(next(iter(given.values())))
        columns = {"client": "a" * count, "v": range(count), "y": "0" * count} | given
        rows = [columns, *zip(*columns.values(), strict=True)]
        return write("t.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))

    return table


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return workbook


@pytest.mark.parametrize("name", ["client", "patient_id"])
def test_an_id_with_and_without_decimals_is_ambiguous(table, name):
    file = table(**{name: ["1", "1.0", "01"]})
    with pytest.raises(UsageError, match=rf"both '1' and '1.0' as values of '{name}'"):
        load(file)
    assert load(file, literal_cells=True).num_clients == (3 if name == "client" else 1)


@pytest.mark.parametrize("mark", ["-", ".", "#REF!", "#DIV/0!", "\u2014"])
def test_a_mark_is_missing_among_words_as_among_numbers(table, mark):
    with pytest.raises(UsageError, match=r"line 3.*'y' is missing"):
        load(table(y=["yes", mark, "no"]))
    for values, expected in (
        (["f", mark, "m"], [[1, 0], [0, 0], [0, 1]]),
        ([2, mark, 4], [[2], [3], [4]]),
    ):
        with pytest.raises(UsageError, match=r"line 3.*'v' is missing"):
            load(table(v=values))
        assert column(load(table(v=values), impute="mean")) == expected
    assert mark in load(table(y=["yes", mark, "no"]), literal_cells=True).label_names


@pytest.mark.parametrize(
    ("labels", "numbers"),
    [
        (["2", "1", "2"], [1, 0, 1]),
        (["10", "2", "3"], [2, 0, 1]),
        (["NO", ">30", "<30"], [2, 1, 0]),
        (["0", "2+", "1"], [0, 2, 1]),
        (["-", "+", "-"], [1, 0, 1]),
    ],
)
def test_there_are_as_many_classes_as_labels(table, labels, numbers):
    data = load(table(y=labels))
    assert (data.num_classes, column(data, "y")) == (len(set(labels)), numbers)
    assert [data.label_names[number] for number in numbers] == labels


def test_a_stated_number_of_classes_keeps_the_labels(table):
    assert column(load(table(y=[2, 1]), num_classes=3), "y") == [2, 1]


def test_ranges_are_categories_but_a_bound_among_numbers_is_refused(table):
    names = load(table(v=["[0-10)", "20-29", ">200"])).preprocessing.feature_names
    assert names == ("v=20-29", "v=>200", "v=[0-10)")
    with pytest.raises(UsageError, match="'<5' in 'v' is not a plain number"):
        load(table(v=[7, "<5"]))


@pytest.mark.parametrize("delimiter", [",", "\t", "  "])
def test_a_table_without_a_header(write, delimiter):
    def saved(text):
        return write("t.data", text.replace(",", delimiter))

    file = saved("a,44,1.5,y\nb,72,2,n\nb,57,3,y\n")
    with pytest.raises(UsageError, match=r"header of .*t.data is missing.*--column_names"):
        load(file, label_column="ill")
    with pytest.raises(UsageError, match="those are 3, and its rows have 4"):
        load(file, column_names="client,age,y")
    data = load(file, column_names="client,age,dose,y")
    assert (column(data), column(data, "y")) == ([[44, 1.5], [72, 2], [57, 3]], [1, 0, 1])
    for new in ("c,9,8,n\n", "c,9,8\n", "9,8\n", "dose,age\n8,9\n"):
        assert data.preprocessing.apply(saved(new)).tolist() == [[9, 8]]


def test_a_first_row_is_neither_a_header_nor_a_title(write):
    with pytest.raises(UsageError, match="is missing: line 1"):
        load(write("t.csv", "44,1,y\n72,2,n\n57,3,y\n"), partition="iid")
    with pytest.raises(UsageError, match=r"line 1.*has 2 cells, not 3"):
        load(write("t.csv", "a,1\na,2,0\na,3,0\n"), column_names="client,v,y")


def test_dates_order_a_split_and_are_features_only_on_request(table, tmp_path):
    days = ["1970-01-09", "1970-01-02 12:00", "1970-01-03T01:00+01:00", "1970-01-09", "1970-01-01"]
    file = table(day=days, client="abbba")
    assert load(file).preprocessing.feature_names == ("v",)
    asked = load(file, columns="day")
    assert column(asked) == [[8], [0], [1.5], [2], [8]]
    assert asked.preprocessing.apply({"day": [date(1970, 1, 5)]}).tolist() == [[4]]
    with pytest.raises(UsageError, match=r"'25573' in 'day' is not a date"):
        asked.preprocessing.apply({"day": [25573]})
    times = [datetime.fromisoformat(day).replace(tzinfo=None) for day in days]
    typed = {"client": list("abbba"), "v": range(5), "y": [0] * 5, "day": times}
    pq.write_table(pa.table(typed), tmp_path / "t.parquet")
    for path in (file, tmp_path / "t.parquet"):
        assert column(load(path, split="0.75,0.25", split_by="day"), split="test") == [[0], [3]]
    with pytest.raises(UsageError, match=r"line 3.*'2024-02-30' in 'day' is not a date"):
        load(table(day=["2024-01-01", "2024-02-30"]), split_by="day")


@pytest.mark.parametrize("label", ["Total", "TOTAL:", "Grand Total", "a Total", "Average"])
def test_a_row_of_totals_is_named_in_training_and_in_new_rows(table, label):
    fitted = load(table(client="aab")).preprocessing
    file = table(client=["a", "a", "b", label])
    for read in (load, fitted.apply):
        with pytest.raises(UsageError, match="line 5: this looks like a row of totals"):
            read(file)
    assert load(file, literal_cells=True).num_clients == 3


def test_a_client_may_be_named_total(table):
    assert load(table(client=["Shell", "Total Oil", "Total", "Total"])).num_clients == 3


def test_a_workbook_is_read_like_its_csv(workbook):
    rows = [
        ["Visits"],
        [],
        [None, "Client", "dose", "smoker", "day", "y"],
        [None, "007", 1.234, True, date(2024, 1, 1), "ill"],
        [None, 7, "2,5", False, datetime(2024, 1, 2, 3), "well"],
        [None, 7, "#DIV/0!", False, date(2024, 1, 3), "well"],
    ]
    file = workbook(About=[["client", "the hospital"]], Visits=rows)
    with pytest.raises(UsageError, match=r"sheet 'Visits', line 6, client '7'.*'dose' is missing"):
        load(file)
    data = load(file, impute="zero")
    assert data.client_ids.tolist() == ["007", "7"]
    expected = [[1.234, 1], [2.5, 0], [0, 0]]
    for x in (column(data), data.preprocessing.apply(file)):
        np.testing.assert_allclose(x, expected)
    assert "Not read, unless --sheets lists them: About of t.xlsx." in data.notes


def test_sheets_are_clients_or_splits_but_not_copies(workbook):
    plain, named = [["v", "y"], [1, 0]], [["client", "v", "y"], ["a", 1, 0]]
    assert load(workbook(north=plain, south=plain)).client_ids.tolist() == ["north", "south"]
    assert list(load(workbook(Test=named, Train=named)).splits) == ["train", "test"]
    file = workbook(data=named, backup=named)
    with pytest.raises(UsageError, match=r"may be a copy.*--sheets"):
        load(file)
    assert [load(file, sheets=names).num_examples for names in ("data", "data,backup")] == [1, 2]


def test_a_device_table_may_be_a_workbook(workbook):
    file = workbook(devices=[["client", "speed"], [2, 5e9], [1, 0.125]])
    read = read_devices(file, ["speed"], np.array(["1", "2"]), np.ones(2, bool))
    assert read["speed"].tolist() == [0.125, 5e9]


def test_a_spreadsheets_numbers_for_dates_are_ambiguous(table):
    file = table(visit_date=[45294, 45326.5], steps_per_day=[12000, 30000])
    for settings in ({}, {"split_by": "visit_date"}):
        with pytest.raises(UsageError, match=r"'visit_date'.*45294, which may be a spreadsheet's"):
            load(file, **settings)
    assert len(load(file, literal_cells=True).preprocessing.feature_names) == 3
    assert len(load(file, drop_columns="visit_date").preprocessing.feature_names) == 2
