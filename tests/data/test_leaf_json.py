import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.readers import leaf_json

GOOD = ([[1.0, 2.0], [3.0, 4.0]], [0, 1])


def load(path, **settings):
    return load_data("custom", path, **{"cache": False, **settings})


def test_a_leaf_folder_is_used_as_it_was_split(tmp_path, write_leaf):
    write_leaf("data/all_data/all.json", {"other": GOOD})
    write_leaf("data/train/shard_10.json", {"c": ([[5, 6]], [2])}, hierarchies=["lear"])
    write_leaf("data/train/shard_2.json.gz", {"007": GOOD}, hierarchies=["hamlet"])
    write_leaf("data/train/shard_3.json", {}, hierarchies=[])
    write_leaf("data/test/all.json", {"c": GOOD, "007": ([], []), "held": ([[0.5, 0]], [1])})
    data = load(tmp_path, split="0.5,0.5")
    assert data.client_ids.tolist() == ["007", "c", "held"]
    assert data.groups.tolist() == ["hamlet", "lear", ""]
    assert [split.sizes.tolist() for split in data.splits.values()] == [[2, 1, 0], [0, 2, 1]]
    assert data.splits["train"].fields["x"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert data.notes[0] == "Not read: data/all_data/all.json."
    assert "used as it is" in data.notes[1]


def test_fedproxs_variant_has_its_keys_in_any_order_and_float_labels(write):
    content = {"user_data": {"f_00000": {"y": [4.0], "x": [[0.5]]}}, "users": ["f_00000"]}
    data = load(write("a.json", "\ufeff" + json.dumps(content, indent=2)), split="1")
    assert (data.num_classes, data.splits["train"].fields["y"].tolist()) == (5, [4])


@given(st.dictionaries(st.text('a"\\[{é', min_size=1, max_size=40), st.integers(1, 4), min_size=1))
def test_any_client_ids_come_back_whatever_the_chunks(tmp_path_factory, sizes):
    user_data = {client: {"x": [[n, 0.5]] * n, "y": [0] * n} for client, n in sizes.items()}
    file = tmp_path_factory.mktemp("leaf") / "a.json"
    file.write_text(json.dumps({"users": list(sizes), "user_data": user_data}))
    with pytest.MonkeyPatch.context() as patch:
        read = leaf_json._LimitedStream.read
        patch.setattr(leaf_json._LimitedStream, "read", lambda self, size: read(self, min(size, 7)))
        patch.setattr(leaf_json, "_BATCH_BYTES", 50)
        patch.setattr(leaf_json, "MAX_DEPTH", 5)  # so that any miscounted bracket shows
        data = load(file, split="1")
    assert data.client_ids.tolist() == list(sizes)
    counts = list(sizes.values())
    assert data.splits["train"].fields["x"][:, 0].tolist() == np.repeat(counts, counts).tolist()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (([[1.0, 2.0], [3.0]], [0, 1]), "differ in length"),
        (([[1.0, 2.0, 3.0]], [0]), "differ in length"),
        (([[1.0, 2.0]], [0, 1]), "1 inputs for 2 labels"),
        (([[1.0, None]], [0]), "x is missing, see --impute"),
        (([[1.0, 2.0]], [None]), "y is missing"),
        (([[1.0, float("nan")]], [0]), "NaN"),
        (([[1.0, "2"]], [0]), "holds text"),
        (([[1.0, 2.0]], ["cat"]), "mixes numbers and text"),
    ],
)
def test_a_faulty_client_is_named_with_its_file(write_leaf, cache, bad, message):
    file = write_leaf("shard.json", {"a": GOOD, "bad": bad, "c": GOOD})
    with pytest.raises(UsageError, match=rf"shard.json.*client 'bad'.*{message}"):
        load(file, cache=True)
    assert not list(cache.iterdir())


def test_a_file_cut_anywhere_is_refused(write_leaf):
    file = write_leaf("cut.json", {"a": GOOD, "b": GOOD})
    whole = file.read_bytes()
    for length in range(0, len(whole), 3):
        file.write_bytes(whole[:length])
        inside_b = whole.index(b'"b": {') + 6 <= length < len(whole) - 2
        with pytest.raises(UsageError, match="cut.json at client 'b'" if inside_b else "cut.json"):
            load(file)


def test_a_client_may_not_be_repeated_or_absent(tmp_path, write_leaf, write):
    write_leaf("two/0.json", {"a": GOOD, "b": GOOD})
    write_leaf("two/1.json", {"b": GOOD})
    with pytest.raises(UsageError, match=r"'b' is in both .*0.json and .*1.json"):
        load(tmp_path / "two")
    twice = (tmp_path / "two/0.json").read_text().replace('"b": {', '"a": {')
    with pytest.raises(UsageError, match="'a' twice"):
        load(write("twice.json", twice))
    with pytest.raises(UsageError, match="lists the client 'z'"):
        load(write_leaf("absent.json", {"a": GOOD}, users=["a", "z"]))
    with pytest.raises(UsageError, match="not LEAF's JSON"):
        load(write("other.json", "[1, 2]"))


def test_nesting_and_the_size_of_a_client_are_limited(write, write_leaf, monkeypatch):
    with pytest.raises(UsageError, match="nested deeper"):
        load(write("deep.json", '{"user_data": {"a": {"x": ' + "[" * 1_000_000))
    monkeypatch.setattr(leaf_json, "MAX_CLIENT_BYTES", 200_000)
    rows = [[0.5] * 100] * 100, [0] * 100
    assert load(write_leaf("many.json", dict.fromkeys("abcdefghij", rows))).num_clients == 10
    with pytest.raises(UsageError, match="client past the limit"):
        load(write_leaf("one.json", {"a": (rows[0] * 10, rows[1] * 10)}))
