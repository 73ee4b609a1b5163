import io
import json
import shutil
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data

PAGES = 255 - np.random.default_rng(0).integers(0, 200, (6, 28, 28), np.uint8)
WRITERS, LABELS = ["f0"] * 4 + ["f1"] * 2, np.array([0, 61, 36, 10, 9, 35])


def encoded(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def image_column(pictures):
    return [{"bytes": encoded(pixels), "path": None} for pixels in pictures]


def write_tff(file, clients):
    with h5py.File(file, "w") as opened:
        for client, features in clients.items():
            for name, values in features.items():
                opened[f"examples/{client}/{name}"] = values


def test_every_copy_of_femnist_gives_the_same_data(tmp_path, write_leaf):
    parts = {"f0": slice(0, 4), "f1": slice(4, 6)}
    (tmp_path / "shards").mkdir()
    for name, rows in parts.items():
        np.savez(tmp_path / "shards" / name, client=WRITERS[rows], x=PAGES[rows], y=LABELS[rows])
    np.savez(tmp_path / "on_black.npz", client=WRITERS, x=255 - PAGES, y=LABELS)
    flat = PAGES.reshape(6, 784) / 255
    write_leaf("a.json", {k: (flat[v].tolist(), LABELS[v].tolist()) for k, v in parts.items()})
    floats = (PAGES / 255).astype(np.float32)
    write_tff(
        tmp_path / "a.h5", {k: {"pixels": floats[v], "label": LABELS[v]} for k, v in parts.items()}
    )
    hub = {
        "image": image_column(PAGES),
        "writer_id": WRITERS,
        "hsf_id": [0] * 6,
        "character": LABELS,
    }
    pq.write_table(pa.table(hub), tmp_path / "a.parquet")
    for name in ("shards", "on_black.npz", "a.json", "a.h5", "a.parquet"):
        data = load_data("femnist", tmp_path / name, split="1")
        train = data.splits["train"]
        assert (data.client_ids.tolist(), train.sizes.tolist()) == (["f0", "f1"], [4, 2])
        assert train.fields["x"].dtype == np.uint8
        np.testing.assert_array_equal(train.fields["x"], PAGES[..., None])
        assert "".join(data.label_names[label] for label in train.fields["y"]) == "0zaA9Z"


def test_femnist_has_ink_as_one_unless_leafs_scale_is_asked_for(tmp_path):
    np.savez(file := tmp_path / "a.npz", client=WRITERS, x=PAGES, y=LABELS)
    for scale, paper_and_ink in ((None, [0, 1]), ("unit", [1, 0]), ("signed", [1, -1])):
        scaling = load_data("femnist", file, pixel_scale=scale).scaling
        assert np.array([255, 0]) * scaling.scale + scaling.shift == pytest.approx(paper_and_ink)
    np.savez(file, client=WRITERS, x=PAGES, y=LABELS + 1)
    with pytest.raises(UsageError, match="'f0' has the label 62"):
        load_data("femnist", file)
    np.savez(file, client=WRITERS, x=PAGES[:, :9], y=LABELS)
    with pytest.raises(UsageError, match="--dataset=custom"):
        load_data("femnist", file)


def test_tffs_files_come_split_and_its_cifar_test_clients_are_other_people(tmp_path):
    own = {"image": np.zeros((3, 32, 32, 3), np.uint8), "label": [1, 2, 2]}
    for folder, more in (("plain", {}), ("cifar", {"coarse_label": [0, 0, 0]})):
        (tmp_path / folder).mkdir()
        write_tff(tmp_path / folder / "fed_train.h5", {"0": own | more, "1": own | more})
        write_tff(tmp_path / folder / "fed_test.h5", {"0": own | more})
    plain, cifar = (
        load_data("custom", tmp_path / "plain"),
        load_data("cifar100", tmp_path / "cifar"),
    )
    assert (plain.splits["test"].sizes.tolist(), plain.server_test) == ([3, 0], None)
    assert (len(cifar.server_test["y"]), cifar.num_classes) == (3, 100)
    write_tff(file := tmp_path / "a.h5", {"7": own | {"label": [1]}})
    with pytest.raises(UsageError, match=r"a.h5, client '7'.*differ in length"):
        load_data("custom", file)
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(UsageError, match=r"a.h5, which may be cut short"):
        load_data("custom", file)


def test_hugging_face_splits_and_class_names_are_kept(tmp_path):
    names = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    for part in ("train", "test"):
        table = pa.table({"img": image_column(PAGES), "label": LABELS % 2})
        table = table.replace_schema_metadata({"huggingface": json.dumps(names)})
        pq.write_table(table, tmp_path / f"{part}-00000-of-00001.parquet")
    data = load_data("custom", tmp_path, label_column="label", partition="iid", num_clients=2)
    assert (data.label_names, data.scaling.scale) == (("cat", "dog"), 1 / 255)
    np.testing.assert_array_equal(data.server_test["x"], PAGES[..., None])


def test_a_bad_image_or_list_in_parquet_is_named(tmp_path):
    for second, message in [
        ({"bytes": encoded(PAGES[0])[:60], "path": None}, "image 2 in .*cut short"),
        (image_column([PAGES[0, :9]])[0], "image 2 in .* has the size"),
        ({"bytes": None, "path": "a.png"}, "row 2.*only its path"),
        ([1.0], "row 2.*differs in length"),
    ]:
        first = [1.0, 2.0] if isinstance(second, list) else image_column(PAGES)[0]
        table = pa.table({"client": ["a", "a"], "x": [first, second], "y": [0, 1]})
        pq.write_table(table, tmp_path / "a.parquet")
        with pytest.raises(UsageError, match=message):
            load_data("custom", tmp_path / "a.parquet", split="1")


def test_idx_is_read_and_checked(tmp_path, write_idx, write):
    arrays = write_idx()
    data = load_data("fashion_mnist", tmp_path / "idx")
    train = data.splits["train"]
    assert (data.num_clients, data.label_names[9]) == (100, "Ankle boot")
    np.testing.assert_array_equal(
        train.fields["x"][..., 0], arrays["train-images-idx3"][train.source_rows]
    )
    for content, message in [
        (b"\0\0\x08\x01\0\0\0\x32" + bytes(49), "cut short"),
        (b"\0\0\x08\x01\0\0\0\x02\0\0", "50 images, but .* 2 labels"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "past the limit"),
        (b"<html>", "not an IDX file"),
    ]:
        write("idx/t10k-labels-idx1-ubyte.gz", content)
        with pytest.raises(UsageError, match=message):
            load_data("mnist", tmp_path / "idx")


@pytest.mark.parametrize(
    ("dataset", "files", "coarse"),
    [("cifar10", ("data_batch_1", "test_batch"), b""), ("cifar100", ("train", "test"), b"\1")],
)
def test_cifars_binary_archive_is_read_and_its_pickles_are_not(
    tmp_path, write, dataset, files, coarse
):
    planes = np.random.default_rng(0).integers(0, 256, (3, 32, 32), np.uint8)
    for name in files:
        write(f"bin/{name}.bin", (coarse + b"\7" + planes.tobytes()) * 4)
        write(f"python/{name}", b"\x80\x02")
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "bin", "cifar-bin")
    data = load_data(dataset, tmp_path / "cifar.tar.gz", num_clients=2)
    assert data.server_test["y"].tolist() == [7] * 4
    assert data.splits["train"].fields["x"][0, 5, 9].tolist() == planes[:, 5, 9].tolist()
    with pytest.raises(UsageError, match="pickles"):
        load_data(dataset, tmp_path / "python")
    write(f"bin/{files[0]}.bin", bytes(5000))
    with pytest.raises(UsageError, match="cut short"):
        load_data(dataset, tmp_path / "bin")


@pytest.fixture
def celeba(tmp_path, write):
    """Twelve faces, each of one colour that tells its number. Only every third one smiles."""
    names = [f"{number:06}.jpg" for number in range(12)]
    for number, name in enumerate(names):
        face = np.full((218, 178, 3), 20 * number, np.uint8)
        write(f"data/raw/img_align_celeba/{name}", encoded(face, "JPEG"))
    owners = ["007"] * 5 + ["7"] * 5 + ["few"] * 2
    write(
        "data/raw/identity_CelebA.txt", "\r\n".join(map(" ".join, zip(names, owners, strict=True)))
    )
    rows = [f"{name}  {1 if n % 2 else -1} {-1 if n % 3 else 1}" for n, name in enumerate(names)]
    write("data/raw/list_attr_celeba.txt", "\n".join(["12", "Male Smiling ", *rows[::-1]]))
    return tmp_path


def numbers_of(split):
    return np.rint(split.fields["x"].mean(axis=(1, 2, 3)) / 20).astype(int).tolist()


def test_celeba_matches_attributes_by_name_and_needs_five_pictures(celeba):
    shutil.make_archive(
        celeba / "data/raw/img_align_celeba", "zip", celeba / "data/raw", "img_align_celeba"
    )
    for _ in ("folder", "zip"):
        data = load_data("celeba", celeba, split="1", sensitive_column="male")
        train = data.splits["train"]
        assert (data.client_ids.tolist(), train.fields["x"].shape) == (
            ["007", "7"],
            (10, 84, 84, 3),
        )
        assert numbers_of(train) == list(range(10))
        assert train.fields["y"].tolist() == [n % 3 == 0 for n in range(10)]
        assert train.fields["sensitive"].tolist() == [n % 2 for n in range(10)]
        shutil.rmtree(celeba / "data/raw/img_align_celeba", ignore_errors=True)


def test_celeba_names_a_missing_picture_or_attribute(celeba):
    (celeba / "data/raw/img_align_celeba/000003.jpg").unlink()
    with pytest.raises(UsageError, match=r"000003.jpg: No such file"):
        load_data("celeba", celeba)
    attributes = celeba / "data/raw/list_attr_celeba.txt"
    attributes.write_text(attributes.read_text().rsplit("\n", 1)[0])
    with pytest.raises(UsageError, match=r"000000.jpg of client '007'"):
        load_data("celeba", celeba)


def test_celeba_from_leafs_json_and_from_hugging_face(celeba, write_leaf, tmp_path_factory):
    write_leaf("data/train/a.json", {"9": (["000004.jpg"] * 4, [1.0] * 4)})
    write_leaf("data/test/a.json", {"9": (["000011.jpg"], [0.0])})
    test = load_data("celeba", celeba).splits["test"]
    assert (numbers_of(test), test.fields["y"].tolist()) == ([11], [0])
    hub, faces = tmp_path_factory.mktemp("hub"), np.full((5, 218, 178, 3), 60, np.uint8)
    for celebrity, part in enumerate(("train", "valid", "test")):
        table = {"image": image_column(faces), "celeb_id": [celebrity] * 5, "Smiling": [True] * 5}
        pq.write_table(pa.table(table), hub / f"{part}-00000-of-00001.parquet")
    test = load_data("celeba", hub).splits["test"]
    assert (numbers_of(test), test.sizes.tolist()) == ([3, 3, 3], [1, 1, 1])


def test_celeba_with_its_attributes_as_csv(celeba):
    expected = load_data("celeba", celeba, cache=False).fingerprint
    text = celeba / "data/raw/list_attr_celeba.txt"
    lines = [",".join(line.split()) for line in text.read_text().splitlines()[1:]]
    text.with_suffix(".csv").write_text("image_id," + "\n".join(lines))
    text.unlink()
    assert load_data("celeba", celeba, cache=False).fingerprint == expected
