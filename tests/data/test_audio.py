"""WAV files as users save them, their log-mel features, and folders and tables of them."""

import io
import json
import math
import shutil
import struct
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import wavfile

import fedjax_sim as fs
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import wav
from fedjax_sim.data.log_mel import LogMel
from fedjax_sim.data.store import open_store, save_store
from fedjax_sim.runs.settings.config import RunConfig
from tests.test_docs import python_blocks

STEP = 1 / 1024  # of the features


def tone(hertz, rate=8000, seconds=0.2):
    """A tone that swells and fades, so that it has no click with energy at all frequencies."""
    times = np.arange(round(rate * seconds)) / rate
    return 0.9 * np.sin(2 * np.pi * hertz * times) * np.sin(np.pi * times / seconds) ** 2


def pcm(samples, rate=8000, bits=16):
    """A file from the standard library's writer. `samples` is [frames] or [frames, channels]."""
    whole = np.rint(samples * 2 ** (bits - 1)).astype("<i8") + 128 * (bits == 8)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((whole[:1].size or 1, bits // 8, rate, 0, "NONE", ""))
        writer.writeframes(whole.reshape(-1, 1).view(np.uint8)[:, : bits // 8].tobytes())
    return file.getvalue()


def floats(samples, rate=8000):
    wavfile.write(file := io.BytesIO(), rate, samples)
    return file.getvalue()


def patched(content, at, layout, value):
    field = struct.pack(layout, value)
    return content[:at] + field + content[at + len(field) :]


def features(content, log_mel=LogMel(8000, 20, 16)):  # noqa: B008 (it is frozen)
    x, notes = log_mel.apply(wav.Recordings([content], ["a.wav"]))
    return x[0], notes


def by_definition(samples, rate, bands, size):
    """Log-mel features by loops, with a Fourier transform of `size` points as a plain sum."""
    width, top = round(rate / 40), 2595 * math.log10(1 + rate / 2 / 700)
    edges = [700 * (10 ** (top * i / (bands + 1) / 2595) - 1) for i in range(bands + 2)]
    centred, power = (
        samples - samples.mean(),
        np.zeros((math.ceil(100 * len(samples) / rate), bands)),
    )
    for frame in range(len(power)):
        places = frame * rate // 100 - width // 2 + np.arange(width)
        inside = [centred[place] if 0 <= place < len(samples) else 0 for place in places]
        windowed = inside * np.sin(np.pi * np.arange(width) / width) ** 2
        for k in range(size // 2 + 1):
            energy = abs(windowed @ np.exp(-2j * np.pi * k * np.arange(width) / size)) ** 2
            hertz = k * rate / size
            for band, (low, peak, high) in enumerate(
                zip(edges, edges[1:], edges[2:], strict=False)
            ):
                weight = min((hertz - low) / (peak - low), (high - hertz) / (high - peak))
                power[frame, band] += max(0, weight) * energy
    return np.maximum(0, 1 + 10 * np.log10(power / power.max()) / 60)


@pytest.mark.parametrize(("rate", "size"), [(8000, 512), (11025, 1024)])
def test_features_equal_their_definition(rate, size):
    noise = np.random.default_rng(0).normal(size=rate // 14)
    samples = noise * np.geomspace(1, 1e-5, len(noise))
    samples[0] -= samples.sum()  # or the offset would be louder than the end
    wanted = by_definition(samples + 0.1, rate, 12, size)
    x, notes = features(floats(samples + 0.1, rate), LogMel(rate, 10, 12))
    assert wanted.shape == (8, 12) and wanted.min() == 0 and not notes
    np.testing.assert_allclose(x, np.pad(wanted, ((0, 2), (0, 0))), atol=0.51 * STEP, rtol=0)


@settings(max_examples=20)
@given(st.integers(4000, 96000), st.integers(8, 128))
def test_every_band_hears_a_click(rate, bands):
    click = wav.Sound(np.eye(1, rate // 10, rate // 20)[0], rate)
    assert LogMel(rate, 10, bands).power(click)[5].min() > 1e-3


TONE = tone(700)
TAGGED = pcm(TONE)[:36] + b"LIST\3\0\0\0abc\0bext\2\0\0\0ab" + pcm(TONE)[36:]
SAVED = {
    "8 bits": (pcm(TONE, bits=8), 2**-8),
    "16 bits": (pcm(TONE), 2**-16),
    "24 bits": (pcm(TONE, bits=24), 2**-24),
    "32 bits": (pcm(TONE, bits=32), 2**-32),
    "floats": (floats(TONE.astype(np.float32)), 2**-24),
    "stereo": (pcm(np.stack([1.1 * TONE, 0.9 * TONE], axis=1), bits=24), 2**-24),
    "tags": (patched(TAGGED, 4, "<I", len(TAGGED) - 8), 2**-16),
    "piped": (patched(patched(pcm(TONE), 4, "<I", 2**32 - 1), 40, "<I", 2**32 - 1), 2**-16),
    "whole size": (patched(pcm(TONE), 4, "<I", len(pcm(TONE))), 2**-16),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_samples_to_their_last_bit(way):
    content, rounding = SAVED[way]
    sound = wav.decode(content, "a.wav")
    assert sound.rate == 8000 and np.abs(sound.samples - TONE).max() <= 1.001 * rounding


@pytest.mark.parametrize("rate", [11025, 16000, 44100])
def test_rate_and_volume_change_no_feature_and_high_tones_do_not_fold_back(rate):
    saved = pcm((tone(700, rate) + tone(5400, rate)) / 50, rate, bits=24)
    np.testing.assert_allclose(features(saved)[0], features(pcm(TONE))[0], atol=0.01)


def test_a_long_recording_keeps_its_sound_and_a_silent_one_is_said():
    x, notes = features(pcm(np.pad(TONE, (8000, 4000))), LogMel(8000, 21, 16))
    np.testing.assert_allclose(x[:20], features(pcm(TONE))[0], atol=STEP)
    assert "1 of 1 recordings are longer than --clip_seconds=0.21" in notes[0]
    x, notes = features(pcm(np.full(800, 0.1)))
    assert not x.any() and notes == ["1 of 1 recordings are silent, such as a.wav."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (pcm(TONE[:0]), "has no samples"),
        (pcm(TONE)[:1000], "cut short: it has 1,000 of 3,244 bytes"),
        (pcm(TONE)[:-2], "cut short"),
        (pcm(TONE)[:6], "cut short"),
        (patched(pcm(TONE), 40, "<I", 100), "counts only 100 of 3,200 bytes"),
        (patched(pcm(TONE), 4, "<I", 0), "damaged"),
        (b"ID3\4" + bytes(100), "is no WAV file"),
        (patched(pcm(TONE), 20, "<H", 7), "is compressed"),
        (patched(pcm(TONE), 22, "<H", 0), "damaged"),
        (pcm(TONE, rate=1), "has 1 samples a second"),
        (floats(np.array([0, np.nan])), "missing or infinite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(content, message):
    with pytest.raises(UsageError, match=rf"a\.wav.*{message}"):
        wav.decode(content, "a.wav")


@pytest.fixture
def voices(write):
    """A folder of SPEAKER/WORD/TAKE.wav. Ann's files have twice the rate of Bob's."""
    for take in range(5):
        for word, hertz in (("high", 2000), ("low", 400)):
            write(f"voices/ann/{word}/{take}.wav", pcm(tone(hertz + 9 * take, 16000), 16000))
            file = write(f"voices/bob/{word}/{take}.WAV", pcm(tone(hertz - 9 * take, 8000, 0.1)))
    return file.parents[2]


def listing(folder):
    files = sorted(file.relative_to(folder) for file in folder.glob("*/*/*"))
    return [{"speaker": f.parts[0], "file": str(f), "label": f.parts[1]} for f in files]


def as_csv(rows):
    return "\n".join(",".join(row) for row in [rows[0], *(row.values() for row in rows)])


def test_folders_and_every_kind_of_table_give_the_same_data(voices, write, tmp_path):
    data = fs.load_data("custom", voices)
    assert data.client_ids.tolist() == ["ann", "bob"] and data.label_names == ("high", "low")
    assert data.preprocessing.log_mel == LogMel(8000, 20, 40)
    rows = listing(voices)
    inside = [row | {"file": {"bytes": (voices / row["file"]).read_bytes()}} for row in rows]
    pq.write_table(pa.Table.from_pylist(inside), tmp_path / "a.parquet")
    absolute = [json.dumps(row | {"file": str(voices / row["file"])}) for row in rows]
    write("voices/metadata.csv", as_csv(rows).replace("/", "\\"))
    for source in (voices, tmp_path / "a.parquet", write("a.jsonl", "\n".join(absolute))):
        listed = fs.load_data("custom", source, audio_column="file")
        assert listed.fingerprint == data.fingerprint and "Not read" not in str(listed.notes)
    with pytest.raises(UsageError, match=r"no column .client.*--audio_column=file"):
        fs.load_data("custom", voices)
    save_store(data, tmp_path / "store")
    assert open_store(tmp_path / "store").preprocessing == data.preprocessing


def test_the_cache_sees_a_change_in_a_file_that_a_table_names(voices, write, cache):
    table = write("voices/a.csv", as_csv(listing(voices)))
    before = fs.load_data("custom", table, audio_column="file").fingerprint
    write("voices/bob/low/0.WAV", pcm(tone(300)))
    assert fs.load_data("custom", table, audio_column="file").fingerprint != before
    (voices / "bob/low/0.WAV").unlink()
    with pytest.raises(UsageError, match="line 17, client 'bob': there is no file 'bob/low/0"):
        fs.load_data("custom", table, audio_column="file")


def test_copies_of_a_recording_stay_in_one_split(voices):
    for file in list(voices.glob("*/*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    data = fs.load_data("custom", voices)
    train, test = ({x.tobytes() for x in data.splits[n].fields["x"]} for n in ("train", "test"))
    assert test and not train & test


@pytest.mark.parametrize(
    ("stray", "options", "message"),
    [
        ("voices/ann/low/9.mp3", {}, r"9\.mp3 is no WAV file"),
        ("voices/ann/low/more/9.wav", {}, "one folder deeper"),
        ("voices/README", {"audio_column": "file"}, "--audio_column has no effect"),
        ("voices/README", {"clip_seconds": 601}, "--clip_seconds"),
        ("voices/README", {"tokenizer": "a"}, "needs a table"),
    ],
)
def test_a_bad_folder_or_setting_is_refused(voices, write, stray, options, message):
    write(stray, "ID3 and more")
    with pytest.raises(UsageError, match=message):
        fs.load_data("custom", voices, **options)


def test_settings_of_audio_are_refused_on_other_data(write):
    with pytest.raises(UsageError, match="--mel_bands is for WAV files"):
        fs.load_data("custom", write("a.csv", "client,v,y\na,1,0\na,2,1"), mel_bands=20)


def test_spoken_digits_has_the_official_split_unless_another_is_asked_for(write):
    takes = {4: 300, 5: 900, 40: 2000}
    for take, hertz in takes.items():
        for name in (f"3_ann_lee_{take}", f"7_bob_{take}"):
            file = write(f"set/recordings/{name}.wav", pcm(tone(hertz + len(name))))
    data = fs.load_data("spoken_digits", folder := file.parents[1])
    assert data.client_ids.tolist() == ["ann_lee", "bob"] and data.num_classes == 10
    test = data.splits["test"].fields
    assert test["y"].tolist() == [3, 7] and test["x"].shape == (2, 100, 40)
    assert (test["x"] == data.preprocessing.apply(sorted(folder.rglob("*_4.wav")))).all()
    held_out = fs.load_data("spoken_digits", folder, split_by="client")
    assert sorted(held_out.splits["test"].sizes) == [0, 3]
    write("set/old/7_bob_5.wav", file.read_bytes())
    with pytest.raises(UsageError, match="the same take"):
        fs.load_data("spoken_digits", folder)


def test_recordings_get_their_model_however_they_are_given(voices, write, tmp_path):
    def model(data, **options):
        return RunConfig.from_settings({"dataset": "custom", "data": data, **options}).model

    save_store(data := fs.load_data("custom", voices), tmp_path / "store")
    archives = [shutil.make_archive(tmp_path / kind / "a", kind, voices) for kind in ("zip", "tar")]
    sources = (voices, data, tmp_path / "store", *archives, tmp_path / "zip")
    assert {model(source) for source in sources} == {"audio_cnn"}
    write("voices/measured.csv", "client,pitch,y\n")
    assert (model(voices), model(voices, audio_column="file")) == ("logreg", "audio_cnn")


@pytest.mark.slow
def test_the_pages_example_learns_by_default_and_predicts_on_files(voices, write, monkeypatch):
    monkeypatch.chdir(voices.parent)
    stereo = np.stack([np.pad(tone(420, 44100), 44100)] * 2, axis=1)
    files = [write("new/1.wav", pcm(stereo, 44100)), write("new/2.wav", floats(tone(1990)))]
    table = write("new/list.csv", "id;Path\n1;1.wav\n2;2.wav\n")
    exec("\n".join(python_blocks("docs/audio.md")), names := {})
    assert names["words"].tolist() == ["low", "high"]
    run = fs.load_run("run")
    x = run.preprocessing.apply(files)
    for new in (files, np.array(files, str), table.parent, str(table), {"path": files}, x):
        assert run.predict(new).tolist() == ["low", "high"]
    assert run.predict(files[1]).tolist() == ["high"]
    assert run.evaluate(voices)["test_accuracy"] == 1
    for bad in (np.zeros((1, 20 * 40)), []):  # a waveform is not taken for flat features
        with pytest.raises(UsageError, match="one or more WAV files"):
            run.predict(bad)
    with pytest.raises(UsageError, match=r"Cannot read missing\.wav"):
        run.predict("missing.wav")
