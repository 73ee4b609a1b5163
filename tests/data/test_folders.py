"""Folders as users keep them: nothing in one is left out in silence."""

import gzip
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import fedjax_sim as fs
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.new_data import read_new_data

FIVE = "1,0\n2,1\n5,0\n6,1\n7,0\n"
TABLE = "client,v,y\na,1,0\nb,2,1\n"


def load(path, dataset="custom", **settings):
    return load_data(
        dataset, path, **{"split": "1", "standardize": False, "cache": False} | settings
    )


def inputs(data, split="train"):
    return data.splits[split].fields["x"].ravel().tolist()


def picture(shade, size=(8, 8), mode="RGB"):
    Image.new("L", size, shade).convert(mode).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def shades(fields):
    return fields["x"][:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("2024/b.csv", "client,v,y\na,3,0\n"),
        ("old/older/b.csv.gz", "client,v,y\na,3,0\n"),
        ("b.txt", "client\tv\ty\na\t3\t0\n"),
        ("b.dat", "client v  y\n a 3  0\n a 3 0\n"),
    ],
)
def test_further_data_is_refused_by_name_until_a_setting_decides(tmp_path, write, name, content):
    write("a.csv", TABLE)
    write(name, content)
    with pytest.raises(UsageError, match=f"further data: {name}.*--other_files"):
        load(tmp_path)
    assert set(inputs(load(tmp_path, other_files="read"))) == {1, 2, 3}
    skipped = load(tmp_path, other_files="skip")
    assert (inputs(skipped), skipped.notes[0]) == ([1, 2], f"Not read: {name}.")


def test_what_is_no_data_is_named_and_own_output_is_passed_over(tmp_path, write):
    write("a.csv", TABLE)
    write("notes.txt", "Collected by the ward, in spring.\nAsk first.\nDo not share it.\n")
    write("meta.json", '{"version": 1}')
    write("runs/one/rounds.csv", "round,loss\n1,2\n")
    write("runs/one/preprocessing.json", "{}")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert load(tmp_path).notes[0] == "Not read: meta.json, notes.txt."


def test_a_table_beside_the_splits_is_not_taken_for_one_of_them(tmp_path, write):
    for name in ("train/a.csv", "test/a.csv", "late.csv"):
        write(name, TABLE)
    with pytest.raises(UsageError, match=r"further data: late.csv"):
        load(tmp_path)
    with pytest.raises(UsageError, match=r"late.csv is not"):
        load(tmp_path, other_files="read")


@pytest.mark.parametrize(
    "layout",
    ["{c}/{s}.csv", "{s}/{c}/data.csv", "all/{c}/{s}/part.csv", "client={c}/x_{s}.csv"],
)
def test_a_folder_for_each_client(tmp_path, write, layout):
    for value, (client, split) in enumerate(
        (c, s) for c in ("007", "7") for s in ("train", "test")
    ):
        write(layout.format(c=client, s=split), f"v,y\n{value},0\n")
    data = load(tmp_path)
    assert data.client_ids.tolist() == ["007", "7"]
    assert (inputs(data), inputs(data, "test")) == ([0, 2], [1, 3])


def test_folders_with_the_same_clients_may_be_copies(tmp_path, write):
    write("clean/a.csv", TABLE)
    write("raw/a.csv", "client,v,y\nc,3,0\n")
    assert load(tmp_path).client_ids.tolist() == ["a", "b", "c"]
    write("raw/a.csv", TABLE)
    with pytest.raises(UsageError, match="'a' is in both the folder clean and the folder raw"):
        load(tmp_path)
    assert load(tmp_path, other_files="read").num_examples == 4


def test_an_empty_client_is_left_out_and_counted(tmp_path, write, write_leaf):
    write("tables/a.csv", "v,y\n1,0\n")
    write("tables/b.csv", "v,y\n")
    for path in (tmp_path / "tables", write_leaf("a.json", {"a": ([[1]], [0]), "b": ([], [])})):
        data = load(path)
        assert data.client_ids.tolist() == ["a"]
        assert "Left out 1 of 2 clients, which have no examples: b." in data.notes


def test_pictures_by_class_with_an_official_test_set(tmp_path, write, cache):
    for number in range(12):  # 10 comes after 9, and `images` tells nothing
        write(f"set/train/{number}/images/a.PNG", picture(number, mode="RGB" if number else "L"))
    write("set/test/10/images/a.png", picture(99))
    write("set/classes.txt", "0 zero\n1 one\n")
    (packed := tmp_path / "packed").mkdir()
    shutil.make_archive(packed / "pictures", "zip", tmp_path / "set")
    for path in (tmp_path / "set", packed):
        data = load(path, split=None)
        train = data.splits["train"].fields
        assert (train["x"].shape, data.num_clients) == ((12, 8, 8, 3), 3)
        assert shades(train) == train["y"].tolist()
        assert (shades(data.server_test), data.server_test["y"].tolist()) == ([99], [10])
        assert "Not read: classes.txt." in data.notes


def test_pictures_by_client_and_class(tmp_path, write):
    for shade, name in enumerate(("ann/dog", "ann/cat", "bob/dog")):
        write(f"set/{name}/a.png", picture(shade, mode="L"))
    data = load(tmp_path / "set")
    train = data.splits["train"].fields
    assert (data.client_ids.tolist(), data.label_names) == (["ann", "bob"], ("cat", "dog"))
    assert (train["x"].shape[3], shades(train), train["y"].tolist()) == (1, [1, 0, 2], [0, 1, 1])
    write("set/bob/dog/b.png", picture(3, (20, 10), "L"))
    with pytest.raises(UsageError, match=r"b.png has the size.*--image_size"):
        load(tmp_path / "set")
    data = load(tmp_path / "set", image_size=(6, 5))
    write("new/dog/a.png", picture(7, (9, 9), "L"))
    new = read_new_data(tmp_path / "new", data).splits["train"].fields
    assert (new["x"].shape, shades(new), new["y"].tolist()) == ((1, 6, 5, 1), [7], [1])


@pytest.mark.parametrize(
    ("name", "message"),
    [("ann/cat/b.png", "one folder deeper"), ("cat/b.heic", r"Cannot read .*b.heic")],
)
def test_a_picture_that_does_not_fit_is_refused_by_name(tmp_path, write, name, message):
    write("cat/a.png", picture(0))
    write("dog/a.png", picture(1))
    write("bob/dog/a.png" if "ann" in name else "cat/c.png", picture(2))
    write(name, b"?")
    with pytest.raises(UsageError, match=message):
        load(tmp_path)


def test_hugging_faces_saved_folder_and_a_feather_file(tmp_path, write):
    described = {"info": {"features": {"label": {"names": ["z", "a"], "_type": "ClassLabel"}}}}
    table = pa.table({"client": ["p", "q"], "v": [1, 2], "label": [1, 0]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
    write("hub/dataset_dict.json", '{"splits": ["train", "test"]}')
    for split in ("train", "test"):
        folder = write(f"hub/{split}/state.json", "{}").parent
        for name in ("data-00000-of-00001.arrow", "cache-0123456789abcdef.arrow"):
            with pa.ipc.new_stream(folder / name, table.schema) as writer:
                writer.write(table)
    with pa.ipc.new_file(tmp_path / "t.feather", table.schema) as writer:
        writer.write(table)
    for name, count in (("hub", 4), ("t.feather", 2)):
        data = load(tmp_path / name)
        assert (inputs(data), data.label_names, data.num_examples) == ([1, 2], ("z", "a"), count)


@pytest.mark.parametrize("dataset", ["custom", "mnist"])
def test_pictures_with_channels_first_get_them_last(tmp_path, dataset):
    shape = (3, 5, 6) if dataset == "custom" else (1, 28, 28)
    x = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    np.savez(file := tmp_path / "t.npz", x=x, y=[0, 1], client=[0, 0])
    data, last = load(file, dataset), x.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(data.splits["train"].fields["x"], last)
    np.testing.assert_array_equal(read_new_data(file, data).splits["train"].fields["x"], last)
    for given in (x, last):
        np.testing.assert_allclose(data.preprocessing.apply(given), last / 255, rtol=1e-6)
    if dataset == "custom":
        np.testing.assert_array_equal(
            load(file, channels_first=False).splits["train"].fields["x"], x
        )


def test_the_advice_on_a_pickled_dict_makes_a_file_that_is_read(tmp_path):
    np.savez(old := tmp_path / "0.npz", data={"x": [[1.0]], "y": [0], "client": [0]})
    with pytest.raises(UsageError, match="PFLlib") as caught:
        load(old)
    command = str(caught.value).split("arrays: ")[1].rstrip(".")
    eval(command, {"np": np, "OLD": old, "NEW": (new := tmp_path / "new.npz")})
    assert inputs(load(new)) == [1]


def test_a_compressed_twin_with_other_rows_is_further_data(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    assert inputs(load(tmp_path)) == [1, 2]
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"client,v,y\nc,3,0\n"))
    with pytest.raises(UsageError, match=r"further data: a\.csv"):
        load(tmp_path)
    assert sorted(inputs(load(tmp_path, other_files="read"))) == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("v,y\n" + FIVE, "have the same content"),
        ("v,y\n3,1\n" + FIVE, "all the other files again"),
        ("v,y,client\n3,1,B\n" + FIVE.replace("\n", ",A\n"), "all the other files again"),
        ("v,y\n4,1\n" + FIVE, None),
    ],
)
def test_a_copy_or_a_merger_of_the_other_files_is_refused(tmp_path, content, cause):
    files = {"a": "v,y\n" + FIVE, "b": "v,y\n3,1\n", "c": content, "d": "v,y\n", "e": "v,y\n"}
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text)
    if cause:
        with pytest.raises(UsageError, match=cause):
            load(tmp_path)
    found = load(tmp_path, other_files="read" if cause else None)
    assert found.num_examples == 5 + content.count("\n")


@pytest.mark.slow
def test_train_and_sweep_log_the_notes_on_data_that_they_load(tmp_path, caplog):
    (tmp_path / "a.csv").write_text(TABLE + "a,3,1\nb,4,0\nc,5,0\n")
    settings = {"dataset": "custom", "data": tmp_path / "a.csv", "rounds": 0}
    fs.train(out=tmp_path / "run", **settings)
    fs.sweep(out=tmp_path / "sweep", grid={"seed": [0]}, **settings)
    assert caplog.text.count("dropped 1 of 3 clients") == 2
