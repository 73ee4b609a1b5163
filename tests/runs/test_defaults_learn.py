"""Raw files in, a trained model out, on each data set's own defaults but for fewer rounds."""

import json

import numpy as np
import pytest
from PIL import Image

import fedjax_sim as fs

pytestmark = pytest.mark.slow


def train(tmp_path, **settings):
    return fs.train(eval_every=0, out=tmp_path / "run", **settings)


def write_celeba(folder, people, each):
    """Noisy faces in each person's own colour, with a mouth that bends up or down."""
    rng = np.random.default_rng(0)
    (folder / "img_align_celeba").mkdir(parents=True)
    rows, columns = np.mgrid[:218, :178]
    identities, attributes = [], [str(people * each), "Male Smiling"]
    colours = rng.uniform(120, 230, (people, 3))
    for number in range(people * each):
        person, smiling, name = number // each, rng.choice([-1, 1]), f"{number:06}.jpg"
        across = columns - 89 - rng.normal(0, 4)
        height = rows - 150 - rng.normal(0, 4) + smiling * (across**2 / 60 - 12)
        mouth = (np.abs(height) < 5) & (np.abs(across) < 40)
        face = np.where(mouth[..., None], 40, colours[person]) + rng.normal(0, 15, (218, 178, 1))
        Image.fromarray(face.clip(0, 255).astype(np.uint8)).save(folder / "img_align_celeba" / name)
        identities.append(f"{name} {person}")
        attributes.append(f"{name} 1 {smiling}")
    (folder / "identity_CelebA.txt").write_text("\n".join(identities))
    (folder / "list_attr_celeba.txt").write_text("\n".join(attributes))
    return folder


def write_reddit(file, authors, each):
    """Comments that count upwards from a random word."""
    rng = np.random.default_rng(0)
    with open(file, "w") as lines:
        for number in range(authors * each):
            words = (rng.integers(20) + np.arange(rng.integers(5, 10))) % 20
            comment = {
                "author": f"user{number % authors}",
                "subreddit": f"place{number % 3}",
                "created_utc": number,
                "body": " ".join(f"w{word}" for word in words),
            }
            print(json.dumps(comment), file=lines)
    return file


def test_celeba(tmp_path):
    data = write_celeba(tmp_path / "celeba", people=10, each=11)
    summary = train(tmp_path, dataset="celeba", data=data, rounds=4)
    assert summary["num_params"] == 31_202
    assert summary["test_accuracy"] >= 0.85


@pytest.mark.parametrize("model", [None, "transformer"])
def test_reddit(model, tmp_path):
    data = write_reddit(tmp_path / "RC_2017-12", authors=4, each=50)
    summary = train(tmp_path, dataset="reddit", data=data, model=model, rounds=12)
    # Guessing the commonest token gets an eighth, and no model can get much past three quarters.
    assert summary["test_accuracy"] > 0.5


def test_a_table_of_five_hospitals(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["Hospital;Patient;Age;Marker;Ward;Outcome"]
    for patient in range(600):
        hospital, ward = patient % 5, rng.choice(["surgery", "intensive"])
        age, marker = rng.normal(55 + 3 * hospital, 12), rng.normal(9000, 2000)
        risk = (age - 61) / 12 + (marker - 9000) / 2000 + (1 if ward == "intensive" else -1)
        outcome = "readmitted" if risk + rng.normal(0, 0.3) > 0 else "home"
        measured = f"{marker:.0f}" if rng.random() > 0.05 else ""
        lines.append(f"00{hospital};P{patient};{age:.0f};{measured};{ward};{outcome}")
    (tmp_path / "visits.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    summary = train(
        tmp_path,
        dataset="custom",
        data=tmp_path / "visits.csv",
        task="binary",
        client_column="hospital",
        label_column="outcome",
        drop_columns="patient",
        impute="median",
        standardize=True,
    )
    assert (summary["num_clients"], summary["num_params"]) == (5, 5)
    assert summary["test_accuracy"] > 0.85 and summary["test_auroc_p10"] > 0.9


def test_sent140_on_held_out_users(tmp_path, real_data):
    data = real_data / "sent140/sample_with_header.csv.gz"
    assert train(tmp_path, dataset="sent140", data=data)["test_accuracy"] > 0.65
