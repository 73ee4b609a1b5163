import io
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data

PICTURES = np.random.default_rng(0).integers(0, 256, (18, 4, 4, 3), np.uint8)


class TinyBirds(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(shape=(4, 4, 3)),
            "kind": tfds.features.ClassLabel(names=["wren", "rook"]),
            "watcher": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("photo", "kind"),
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0, 12), "test": self._generate_examples(12, 18)}

    def _generate_examples(self, first, last):
        for i in range(first, last):
            # Encoding an array is what TFDS needs TensorFlow for.
            Image.fromarray(PICTURES[i]).save(png := io.BytesIO(), "PNG")
            yield i, {"photo": png.getvalue(), "kind": i % 2, "watcher": f"00{i % 3}"}


class NeedsTensorflow(TinyBirds):
    def _generate_examples(self, first, last):
        import tensorflow

        yield tensorflow


@pytest.fixture(autouse=True)
def no_cloud_look_ups(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def assert_holds_the_birds(data):
    assert (data.label_names, data.num_examples) == (("wren", "rook"), 18)
    number_of = {picture.tobytes(): i for i, picture in enumerate(PICTURES)}
    assert sorted(number_of[x.tobytes()] for x in data.server_test["x"]) == list(range(12, 18))
    for index, watcher in enumerate(data.client_ids):
        own = data.splits["train"].client(index)
        numbers = np.array([number_of[x.tobytes()] for x in own["x"]])
        assert (numbers % 2 == own["y"]).all()
        assert len(watcher) == 1 or set(numbers % 3) == {int(watcher)}


def test_a_set_is_prepared_and_then_keyed_by_a_feature_or_partitioned(tmp_path):
    keyed = load_data("tfds:tiny_birds", tmp_path, client_column="watcher")
    assert sorted(keyed.client_ids) == ["000", "001", "002"]
    assert_holds_the_birds(keyed)
    assert_holds_the_birds(load_data("tfds:any", tmp_path / "tiny_birds/1.0.0", num_clients=4))
    with pytest.raises(UsageError, match=r"no column 'wacher'. Did you mean 'watcher'"):
        load_data("tfds:tiny_birds", tmp_path, client_column="wacher")


def test_a_further_test_set_may_be_a_tfds_folder_or_a_plain_file(tmp_path):
    np.savez(tmp_path / "a.npz", x=PICTURES[:1], y=["rook"])
    test_sets = {"plain": tmp_path / "a.npz", "again": tmp_path / "tfds"}
    (tmp_path / "tfds").mkdir()
    data = load_data("tfds:tiny_birds", tmp_path / "tfds", num_clients=2, test_sets=test_sets)
    assert data.test_sets["plain"]["y"].tolist() == [1]
    np.testing.assert_array_equal(data.test_sets["again"]["x"], data.server_test["x"])


def test_tfrecord_files_are_read_without_tensorflow(tmp_path):
    builder = TinyBirds(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare()
    folder = tmp_path / "tiny_birds/1.0.0"
    for split in ("train", "test"):
        records = builder.as_data_source(
            split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
        )
        framed = b"".join(len(r).to_bytes(8, "little") + bytes(4) + r + bytes(4) for r in records)
        (file := folder / f"tiny_birds-{split}.tfrecord-00000-of-00001").write_bytes(framed)
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert_holds_the_birds(load_data("tfds:tiny_birds", folder, num_clients=4))
    file.write_bytes(framed[:-9])
    with pytest.raises(UsageError, match="cut short"):
        load_data("tfds:tiny_birds", folder, num_clients=4)


def test_the_error_says_when_tensorflow_is_needed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UsageError, match="needs TensorFlow to prepare"):
        load_data("tfds:needs_tensorflow", tmp_path)
    with pytest.raises(UsageError, match="has no data set 'no_such_birds'"):
        load_data("tfds:no_such_birds", tmp_path)


def test_a_store_follows_the_default_folder_of_tfds(tmp_path, cache, monkeypatch):
    for name in ("one", "other"):
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / name))
        monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / name))
        for _ in range(2):
            load_data("tfds:tiny_birds", num_clients=2)
        assert (tmp_path / name / "tiny_birds").is_dir()
    assert len(list(cache.glob("stores/*"))) == 2
