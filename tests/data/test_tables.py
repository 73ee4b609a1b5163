import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import files
from fedjax_sim.data.loading import load_data, rearrange
from fedjax_sim.data.preprocessing import Preprocessing

CLEAN = """\
client,age,weight,ward,smoker,y
007,61,1080.5,north,true,sick
007,45,62.25,south,false,well
7,52,90,north,false,sick
7,33,-66.75,east,true,well
"""
COLUMNS = {
    "client": ["007", "007", "7", "7"],
    "age": [61, 45, 52, 33],
    "weight": [1080.5, 62.25, 90, -66.75],
    "ward": ["north", "south", "north", "east"],
    "smoker": [True, False, False, True],
    "y": ["sick", "well", "sick", "well"],
}
HEADER, ROWS = CLEAN.split("\n", 1)


def load(path, **settings):
    unchanged = {"split": "1", "standardize": False, "cache": False}
    return load_data("custom", path, **unchanged | settings)


def assert_is_the_clean_table(data):
    assert data.client_ids.tolist() == ["007", "7"]
    assert data.label_names == ("sick", "well")
    assert data.splits["train"].fields["y"].tolist() == [0, 1, 0, 1]
    assert data.splits["train"].fields["x"].tolist() == [
        [61, 1080.5, 0, 1, 0, 1],
        [45, 62.25, 0, 0, 1, 0],
        [52, 90, 0, 1, 0, 0],
        [33, -66.75, 1, 0, 0, 1],
    ]


SAVED_FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1080", "1.080"),
    "thousands": CLEAN.replace("1080.5", '"1,080.5"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "title": "Patients, by client,,,,\n\nsep=,\n" + CLEAN,
    "letter case": f"{HEADER.upper()}\n{ROWS.replace('true', 'TRUE')}",
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "row numbers": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.splitlines())),
    "header again": CLEAN.replace("7,52", f"{HEADER}\n7,52"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(write, form):
    assert_is_the_clean_table(load(write("t.csv", SAVED_FORMS[form])))


def test_every_table_format_gives_the_same_data(tmp_path, write):
    pq.write_table(pa.table(COLUMNS), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", **COLUMNS)
    for file in (tmp_path / "t.parquet", tmp_path / "t.npz", write("T.CSV.gz", CLEAN)):
        assert_is_the_clean_table(load(file))
    assert_is_the_clean_table(load(write("w.csv", CLEAN.encode("utf-16")), encoding="utf-16"))


def test_a_folder_has_one_table_for_each_client_each_saved_in_its_own_way(tmp_path, write):
    write("007.csv", "age,weight,ward,smoker,y\n61,1080.5,north,true,sick\n45,62.25,south,0,well")
    write("7.csv", "Y;Ward;Weight;Age;Smoker\nsick;north;90;52;0\nwell;east;-66,75;33;1\n")
    write("8.pdf", "")
    write("._7.csv", b"\0\5")
    assert_is_the_clean_table(data := load(tmp_path))
    assert any("8.pdf" in note for note in data.notes)
    for text, message in {
        "age,weight,ward,y\n1,2,east,well\n": r"'smoker' and .*9.csv does not",
        "age,weight,ward,smoker,y\n1,2,3,1,well\n": r"'ward' holds numbers in .*9.csv",
        "age,weight,ward,smoker,y\n1,2,East,1,well\n": "both 'east' and 'East'",
    }.items():
        write("9.csv", text)
        with pytest.raises(UsageError, match=message):
            load(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-12], "line 5, client '7': the row has 4 cells, not 6"),
        (CLEAN.replace("52,", "52,1,"), "line 4, client '7': the row has 7 cells"),
        (CLEAN.replace("east", '"east'), "line 5.*quote may be left open"),
        (
            CLEAN.replace("62.25", ""),
            "line 3, client '007': a value of 'weight' is missing.*impute",
        ),
        (CLEAN.replace("south", "NA"), "client '007'.*If 'NA' is a category"),
        (CLEAN.replace("well\n7,52", "\n7,52"), "line 3, client '007': a value of 'y' is missing"),
        (CLEAN.replace("\n7,33", "\n,33"), "line 5: a value of 'client' is missing"),
        (CLEAN.replace("90", "90 kg"), "line 4, client '7': '90 kg' in 'weight' is not a plain"),
        (CLEAN.replace("90", "1e99"), "line 4, client '7'.*too large"),
        (CLEAN.replace("90", '"90,5"'), "decimal mark is not the same"),
        (CLEAN.replace("\n7,52", "\n7\0,52"), "line 4.*NUL"),
        (CLEAN.replace("age", "ward"), "two columns named 'ward'"),
        (CLEAN.replace("client", "clients"), "no column 'client'. Did you mean 'clients'"),
        (CLEAN.replace(",y", ",outcome"), "no column 'y'.*--label_column"),
        (CLEAN.replace("true,sick", "true,Sick"), "both 'Sick' and 'sick'"),
        ("client,day,y\na,01/31/2024,0\na,02/01/2024,1\n", "'01/31/2024' in 'day' is not a plain"),
        ("client;cost;y\na;1,234;0\na;2,500;1\n", "'1,234'.*--decimal"),
        ("client;cost;y\na;1.234;0\na;17;1\n", "'1.234'.*--decimal"),
        ("client,name,y\n" + "".join(f"a,p{i},0\n" for i in range(30)), "'name'.*like an id"),
        (CLEAN.replace("north", "n\xf6rth").encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        ("client,v,split,y\na,1,train,0\na,2,dev,1\n", "line 3, client 'a'.*'dev' is not train"),
        (HEADER, "holds no examples"),
        ("\n", "is empty"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_faulty_table_is_named_with_its_fault_and_leaves_no_store(write, cache, content, message):
    with pytest.raises(UsageError, match=message) as caught:
        load(write("faulty.csv", content), cache=True)
    assert "faulty.csv" in str(caught.value)
    assert not list(cache.iterdir())


def test_a_cut_file_of_any_format_is_named(tmp_path, write):
    pq.write_table(pa.table(COLUMNS), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", **COLUMNS)
    for file in (tmp_path / "t.parquet", tmp_path / "t.npz", write("t.csv.gz", CLEAN)):
        file.write_bytes(file.read_bytes()[:-20])
        with pytest.raises(UsageError, match=f"{file.name}, which may be cut short"):
            load(file)


def test_a_file_past_a_limit_is_refused(tmp_path, write, monkeypatch):
    with pytest.raises(UsageError, match="columns, past the limit"):
        load(write("wide.csv", "client,y" + ",v" * 100_000))
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    pq.write_table(pa.table(COLUMNS), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", **COLUMNS)
    for name in ("t.parquet", "t.npz"):
        with pytest.raises(UsageError, match="past the limit of 100"):
            load(tmp_path / name)


def test_an_ambiguous_mark_is_read_as_told(write):
    file = write("t.csv", "client;cost;y\na;1,234;0\n")
    for decimal, value in (("point", 1234), ("comma", 1.234)):
        assert load(file, decimal=decimal).splits["train"].fields["x"] == np.float32(value)


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=6),
    st.text('01ab,;"é.', min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_any_numbers_and_client_id_come_back_exactly(tmp_path_factory, values, client, delimiter):
    text = io.StringIO()
    rows = [("client", "v", "w", "y"), *((client, repr(value), 0.5, 0) for value in values)]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    (file := tmp_path_factory.mktemp("table") / "t.csv").write_bytes(text.getvalue().encode())
    data = load(file)
    assert data.client_ids.tolist() == [client]
    assert data.splits["train"].fields["x"][:, 0].tolist() == values


HOSPITALS = """\
Hospital,Patient,Region,Sex,Age,Ward,Note,Split,Outcome
A,1,west,F,10,x,a,train,1
A,1,west,F,,y,b,train,-1
B,2,east,M,20,x,c,train,-1
B,3,east,M,60,,d,train,1
A,4,west,M,1000,z,e,test,1
B,5,east,F,NA,y,f,test,-1
"""
ROLES = {
    "client_column": "hospital",
    "label_column": "outcome",
    "group_column": "region",
    "sensitive_column": "sex",
}


def test_all_is_fitted_on_training_rows_and_applies_to_raw_rows(write):
    file = write("t.csv", HOSPITALS)
    settings = {"drop_columns": "patient,note", "impute": "median", "standardize": True, **ROLES}
    data = load(file, split=None, **settings)
    ages = np.array([10, 20, 20, 60])
    expected = [[(1000 - ages.mean()) / ages.std(), 0, 0], [(20 - ages.mean()) / ages.std(), 0, 1]]
    np.testing.assert_allclose(data.splits["test"].fields["x"], expected, rtol=1e-6)
    assert data.groups.tolist() == ["west", "east"]
    assert data.label_names == ("-1", "1")
    assert data.splits["test"].fields["sensitive"].tolist() == [1, 0]
    saved = Preprocessing.from_dict(json.loads(json.dumps(data.preprocessing.to_dict())))
    assert saved == data.preprocessing
    assert (saved.feature_names, saved.sensitive_names) == (("Age", "Ward=x", "Ward=y"), ("F", "M"))
    for raw in (file, {"ward": ["z", "y"], "age": [1000, None]}):
        np.testing.assert_allclose(saved.apply(raw)[-2:], expected, rtol=1e-6)


def test_columns_can_be_chosen_and_declared_categorical(write):
    file = write("t.csv", HOSPITALS)
    data = load(file, columns="patient", categorical_columns="patient", **ROLES)
    assert data.splits["train"].fields["x"].argmax(axis=1).tolist() == [0, 0, 1, 2]
    for settings, message in [
        ({"columns": "agee"}, "no column 'agee'"),
        ({"columns": "outcome"}, "give the answer away"),
        ({"columns": "patient", "drop_columns": "nothing"}, "no column 'nothing'"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(file, **settings, **ROLES)


def test_a_patient_is_on_one_side_and_is_no_feature(write):
    rows = "".join(f"h{i % 2},p{i % 10},{i % 10},{i % 3}\n" for i in range(60))
    data = load(write("t.csv", "client,patient,n,y\n" + rows), split="0.6,0.4", split_by="patient")
    train, test = (set(split.fields["x"].ravel()) for split in data.splits.values())
    assert (len(train), len(test), len(train | test)) == (6, 4, 10)


def test_labels_follow_the_task(write):
    file = write("t.csv", "client,v,y\na,1,1.5\na,2,2\n")
    data = load(file, task="regression")
    assert (data.num_classes, data.splits["train"].fields["y"].tolist()) == (None, [1.5, 2])
    with pytest.raises(UsageError, match="--task=regression"):
        load(file)
    data = load(write("t.csv", "client,v,y\na,1,2\na,2,4\n"), task="binary")
    assert (data.label_names, data.splits["train"].fields["y"].tolist()) == (("2", "4"), [0, 1])
    with pytest.raises(UsageError, match="'b' has the label -2"):
        load(write("t.csv", "client,v,y\na,1,1\nb,2,-2\n"))


def test_a_table_without_clients_needs_a_partition(write):
    file = write("t.csv", "v,y\n" + "1,0\n2,1\n" * 6)
    with pytest.raises(UsageError, match="choose a --partition"):
        load(file)
    assert load(file, partition="iid", num_clients=3).splits["train"].sizes.tolist() == [4] * 3
    with pytest.raises(UsageError, match="needs a --partition"):
        load(write("c.csv", CLEAN), num_clients=3)


def test_arrays_are_imputed_and_standardized_from_training_rows(tmp_path):
    x = np.array([[1, 5], [3, np.nan], [5, 7], [np.nan, 100]])
    parts = ["train", "train", "train", "test"]
    np.savez(file := tmp_path / "t.npz", x=x, y=[0, 1, 0, 1], client=[1, 1, 2, 2], split=parts)
    with pytest.raises(UsageError, match=r"t.npz, row 2, client '1'.*--impute"):
        load(file)
    data = load(file, impute="mean", standardize=True)
    expected = [[0, (100 - 6) / np.std([5, 6, 7])]]
    scaled = data.splits["test"].fields["x"] * data.scaling.scale + data.scaling.shift
    np.testing.assert_allclose(scaled, expected, atol=1e-4)
    np.testing.assert_allclose(data.preprocessing.apply(x[3:]), expected, atol=1e-4)


def test_pickled_arrays_are_never_opened(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.ones((1, 2)), y=[0], client=np.array(["a"], object))
    with pytest.raises(UsageError, match=r"'client'.*pickled"):
        load(tmp_path / "t.npz")


@pytest.mark.parametrize("name", ["{client}_{split}", "{split}-{client}", "{split}/{client}"])
def test_a_clients_files_for_training_and_testing_are_one_client(tmp_path, write, name):
    for client in ("007", "latest"):
        for split, rows in (("train", 2), ("Test", 1)):
            write(name.format(client=client, split=split) + ".csv", "v,y\n" + "1,0\n" * rows)
    data = load(tmp_path)
    assert data.client_ids.tolist() == ["007", "latest"]
    assert [split.sizes.tolist() for split in data.splits.values()] == [[2, 2], [1, 1]]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("age,outcome\n50,n\n60,y\n70,n\n", "Left out what stands above line 3 of t.csv."),
        ("age,y\n50,1\n60,1\n70,0\n80,1\n260,3\n", None),
        ("Ages,\nage,y\n50,1\n60,0\n", None),
        ("age,y\n50,57\n60,0\n", "makes 58 classes, of which only 2 occur"),
    ],
    ids=["a row taken for the header", "one class absent", "a title", "a count taken for a class"],
)
def test_a_doubtful_reading_is_told(write, content, note):
    notes = load(write("t.csv", content), partition="iid", num_clients=1).notes
    others = [one for one in notes if not one.startswith("Features")]
    assert [note in one for one in others] == ([True] if note else [])


def test_nan_is_no_client_and_large_integers_do_not_wrap(tmp_path):
    x = [[1_700_000_000_000], [-3]]
    np.savez(file := tmp_path / "t.npz", x=x, y=[0, 1], client=[1.0, 1.0])
    stored = load(file).splits["train"].fields["x"]
    assert (stored.dtype, stored.tolist()) == (np.float32, np.float32(x).tolist())
    np.savez(file, x=x, y=[0, 1], client=[1.0, np.nan])
    with pytest.raises(UsageError, match="row 2: a value of 'client' is missing"):
        load(file)


def test_what_was_fitted_on_all_rows_is_not_split_afterwards(tmp_path, write):
    table = write("t.csv", "client,v,y\n" + "".join(f"a,{v},0\n" for v in range(10)))
    np.savez(arrays := tmp_path / "t.npz", x=np.arange(10.0)[:, None], y=[0] * 10, client=[0] * 10)
    for file in (table, arrays):
        for settings, later in (({"standardize": True}, False), ({"impute": "mean"}, None)):
            whole = load(file, **settings)
            assert rearrange(whole, split="1", partition="iid", num_clients=2).num_clients == 2
            with pytest.raises(UsageError, match="before any split"):
                rearrange(whole, standardize=later)
    for data in (
        rearrange(load(table), standardize=True),
        rearrange(load(table, standardize=True)),
    ):
        trained = data.splits["train"].source_rows  # which are also the values
        expected = (9 - trained.mean()) / trained.std()
        assert data.preprocessing.apply({"v": [9]}).item() == pytest.approx(expected, rel=1e-5)
