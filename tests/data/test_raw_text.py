"""Raw text in tables and named sets, as words and through a checkpoint's tokenizer."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_sim as fs
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import texts
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.labels import special_ids
from fedjax_sim.data.loading import load
from fedjax_sim.data.new_data import read_new_data
from fedjax_sim.data.store import open_store, save_store
from fedjax_sim.runs.settings.config import RunConfig

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["!", "[UNK]", "[CLS]", "[SEP]", "<|endoftext|>", "good", "bad"]
WORDS += [f"w{number}" for number in range(300)]
END = WORDS.index("<|endoftext|>")


def save_tokenizer(folder, *, encoder=False, words=WORDS, **config):
    """One id for each word. It has no pad token, and its id 0 is a real word, as GPT-2's is."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if encoder:
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        tokenizer.enable_truncation(4)  # as all-MiniLM's file has both
        tokenizer.enable_padding(length=4)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def decoder(tmp_path):
    return save_tokenizer(tmp_path / "decoder")


@pytest.fixture
def encoder(tmp_path):
    return save_tokenizer(tmp_path / "encoder", encoder=True)


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def counting(start, stop):
    return " ".join(f"w{number}" for number in range(start, stop))


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def fields(data, split="train"):
    return (data.splits[split].fields[name].tolist() for name in "xy")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1), st.integers(1, 7))
def test_every_response_token_is_a_target_once_after_the_token_before_it(sizes, length):
    starts = np.cumsum([0, *map(sum, sizes)])
    ragged = texts.Ragged.of(list(range(a, b)) for a, b in pairwise(starts))
    cut = texts.windows(ragged, np.array([prompt for prompt, _ in sizes]), length)
    wanted = [
        start + place
        for start, (prompt, response) in zip(starts, sizes, strict=False)
        for place in range(max(prompt, 1), prompt + response)
    ]
    counts = cut.y >= 0
    assert cut.y[counts].tolist() == wanted and counts.any(axis=1).all()
    assert (cut.x[counts] + 1 == cut.y[counts]).all()
    assert (np.diff((cut.x >= 0).astype(int)) <= 0).all()  # padding is on the right


def test_only_a_response_and_its_end_are_targets_and_padding_is_no_token(write, decoder):
    pairs = [("! w1 w2", " good !"), ("w3", " bad")]
    file = write("a.jsonl", lines(*({"client": 7, "prompt": p, "completion": r} for p, r in pairs)))
    data = fs.load_data("custom", file, tokenizer=decoder, split="1")
    x, y = fields(data)
    assert x == [ids("! w1 w2 good !"), [*ids("w3 bad"), -1, -1, -1]]
    assert y == [[-1, -1, *ids("good !"), END], [*ids("bad"), END, -1, -1, -1]]
    assert special_ids(data) == (-1, -1) and data.num_classes == data.vocab_size == len(WORDS)
    assert data.preprocessing.apply(["! w1"]).tolist() == [[*ids("! w1"), -1, -1, -1]]


def test_a_long_prompt_loses_its_start_and_that_is_said(write, decoder):
    record = {"client": "a", "q": counting(0, 3), "more": counting(3, 9), "a": "good bad"}
    data = fs.load_data(
        "custom",
        write("a.json", json.dumps([record], indent=1)),
        **{"tokenizer": decoder, "text_column": "q,more", "response_column": "a"},
        **{"sequence_length": 4, "split": "1"},
    )
    assert list(fields(data)) == [[ids("w7 w8 good bad")], [[-1, *ids("good bad"), END]]]
    assert any("1 of 1 prompts lose their start" in note for note in data.notes)


def test_texts_to_classify_are_whole_by_default_and_a_cut_is_said(write, encoder, caplog):
    file = write("a.csv", f"client,text,y\na,{counting(0, 6)},yes\na,good,no\n")
    whole = fs.load_data("custom", file, tokenizer=encoder, split="1")
    x, y = fields(whole)
    assert x == [ids(f"[CLS] {counting(0, 6)} [SEP]"), ids("[CLS] good [SEP]") + [-1] * 5]
    assert y == [1, 0] and not any("cut" in note for note in whole.notes)
    cut = fs.load_data("custom", file, tokenizer=encoder, split="1", sequence_length=4)
    assert next(fields(cut))[0] == ids("[CLS] w0 w1 [SEP]")
    assert any("1 of 2 texts are cut" in note for note in cut.notes)
    assert cut.preprocessing.apply(file).tolist() == next(fields(cut))
    assert "1 of 2 texts are longer" in caplog.text


def test_the_model_limits_the_length_and_may_have_more_ids(write, tmp_path):
    folder = save_tokenizer(tmp_path / "small", n_positions=8, vocab_size=320, eos_token_id=5)
    file = write("a.csv", f"client,text\na,{counting(0, 20)}\n")
    data = fs.load_data("custom", file, tokenizer=folder, split="1")
    assert data.splits["train"].fields["x"].shape == (3, 8) and data.num_classes == 320
    assert list(fields(data))[1][-1] == [*ids("w17 w18 w19"), 5, -1, -1, -1, -1]
    with pytest.raises(UsageError, match="at most 8 tokens"):
        fs.load_data("custom", file, tokenizer=folder, sequence_length=9)


def test_berts_list_of_tokens_stands_for_its_tokenizer_json(write):
    folder = write("bert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\n##ness\n").parent
    file = write("a.csv", "client,text,y\na,Goodness,1\na,x,0\n")
    data = fs.load_data("custom", file, tokenizer=folder, split="1")
    assert next(fields(data)) == [[2, 5, 6, 3], [2, 1, 3, -1]]


def test_a_texts_windows_stay_in_one_split(write, decoder):
    rows = "".join(f"{n % 2},{n},{counting(10 * n, 10 * n + 10)}\n" for n in range(20))
    data = fs.load_data(
        "custom", write("a.csv", "client,id,text\n" + rows), tokenizer=decoder, sequence_length=3
    )
    train, test = (
        {(token - WORDS.index("w0")) // 10 for token in np.ravel(next(fields(data, name)))} - {-1}
        for name in ("train", "test")
    )
    assert len(test) == 4 and train | test == set(range(20)) and not train & test


def test_shakespeares_splits_share_no_target(write_leaf, write, decoder):
    def windows(text):
        starts = range(len(text) - 80)
        return [text[at : at + 80] for at in starts], [text[at + 80] for at in starts]

    text = counting(100, 200)  # five characters a word
    x, y = windows(text)
    whole = write_leaf("whole/all.json", {"lear": (x, y), "fool": (x[::-1], y[::-1])})
    # Without a gap, the first test window holds the last 79 characters of training.
    write_leaf("cut/train/a.json", {"lear": (x[:319], y[:319])})
    write_leaf("cut/test/a.json", {"lear": (x[319:], y[319:])})
    for source in (whole, whole.parent.parent / "cut"):
        data = fs.load_data("shakespeare", source, tokenizer=decoder, sequence_length=8)
        seen, scored = (np.ravel(list(fields(data, name))[1]) for name in ("train", "test"))
        assert set(seen) & set(scored) <= {-1, END} and data.client_ids.tolist() == ["lear"]
        assert len({*seen, *scored} & set(ids(text))) >= 98
    with pytest.raises(UsageError, match="shuffled"):
        fs.load_data(
            "shakespeare", write_leaf("b.json", {"fool": (x[::-1], y[::-1])}), tokenizer=decoder
        )


def test_tweets_and_comments_reach_the_tokenizer_as_they_were_written(write, tmp_path):
    words = [*WORDS, "Good", "&", "é"]
    folder = save_tokenizer(tmp_path / "cased", words=words)
    wanted = [words.index(word) for word in ("Good", "&", "é", "w1", "w2", "w3")]
    body = "Good &amp; é w1 w2 w3"
    tweets = write("t.csv", f"user,polarity,text\na,4,{body}\nb,0,bad\n")
    data = fs.load_data("sent140", tweets, tokenizer=folder, split="1", encoding="utf-8")
    assert next(fields(data))[0] == wanted
    comment = {"author": "a", "subreddit": "s", "body": body}
    comments = write("r.jsonl", lines(*({**comment, "created_utc": n} for n in range(5))))
    data = fs.load_data("reddit", comments, tokenizer=folder)
    assert list(fields(data, "test")) == [[wanted], [[*wanted[1:], END]]]
    again = read_new_data(comments, data, DataConfig("reddit"))
    assert list(fields(again)) == [[wanted] * 5, [[*wanted[1:], END]] * 5]


def test_the_tokenizer_is_kept_with_the_data_and_told_from_another(write, decoder, tmp_path):
    file = write("a.csv", "client,text\n" + "a,good w1\na,w2 bad\n" * 2)
    data = fs.load_data("custom", file, tokenizer=decoder)
    save_store(data, tmp_path / "store")
    assert load(DataConfig("custom", str(tmp_path / "store"), tokenizer=decoder)).num_clients == 1
    save_tokenizer(decoder, words=[*WORDS[:-1], "other"])  # which changes none of these ids
    changed = fs.load_data("custom", file, tokenizer=decoder)
    assert list(fields(changed)) == list(fields(data)) and changed.fingerprint != data.fingerprint
    with pytest.raises(UsageError, match="did not make the prepared data"):
        fs.load_data("custom", tmp_path / "store", tokenizer=decoder)
    stored = open_store(tmp_path / "store")
    assert stored.preprocessing.apply("w299").tolist() == [[*ids("w299"), -1]]
    assert replace(stored).fingerprint == data.fingerprint


def test_a_text_is_no_row_of_totals_and_such_a_row_gets_no_prediction(write, caplog):
    file = write("a.csv", "text,client,y\nfood,a,1\naverage food,a,0\nAverage,a,0\n")
    fitted = fs.load_data("custom", file, text_column="text", split="1").preprocessing
    assert len(fitted.apply(file)) == 3
    assert len(fitted.apply(write("b.csv", "id,text\n1,food\n2,\n"))) == 2
    assert "1 of 2 texts are empty" in caplog.text
    for rows, message in {"1,a\n2,b\nTotal,\n": "line 4: .* totals", "": "no row"}.items():
        with pytest.raises(UsageError, match=message):
            fitted.apply(write("b.csv", "id,text\n" + rows))


def test_words_are_counted_in_training_texts_only(write):
    rows = 'a,"Zoë\'s café, 你好",x,train\na,हिन्दी good,z,train\na,unseen good,x,test\n'
    file = write("a.csv", "client,review,kind,split\n" + rows)
    data = fs.load_data("custom", file, text_column="review", label_column="kind")
    assert set(data.vocabulary[2:]) == {"zoë's", "café", ",", "你", "好", "हिन्दी", "good"}
    assert next(fields(data, "test")) == [[1, data.vocabulary.index("good"), 0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.csv", "client,text\na,good\na, \n", {}, r"line 3, client 'a': 'text' is empty"),
        ("a.csv", "client,body\na,good\n", {}, "no column 'text'.*--text_column"),
        ("a.csv", "client,text\na,good\n", {"task": "binary"}, "no column 'y'"),
        ("a.csv", "client,text\na,good\n", {"label_column": "text"}, "give it away"),
        ("a.csv", "client,text\na,good\n", {"vocab_size": 9}, "cannot be combined"),
        ("a.jsonl", '{"client": 1, "text": "a"}\n{"client": 1, "te', {}, "line 2: expected"),
        ("a.jsonl", '{"client": 1, "text": [{"role": "user"}]}', {}, "holds lists"),
        ("a.jsonl", '{"client": 1, "text": "\\ud800"}', {}, "Cannot read"),
        ("a.jsonl", '{"client": 1, "prompt": null, "response": "a"}', {}, "'prompt' is empty"),
        ("a.jsonl", "3", {}, "must be a JSON object"),
        ("a.jsonl", '{"client": 1, "text": "a"}', {"tokenizer": None}, "--text_column"),
        ("a.csv", "client,text\na,good\n", {"tokenizer": "nowhere"}, "no file or folder nowhere"),
    ],
)
def test_bad_input_is_refused_with_its_cause(write, decoder, name, content, settings, message):
    with pytest.raises(UsageError, match=message):
        fs.load_data("custom", write(name, content), **{"tokenizer": decoder, **settings})


def test_a_table_of_text_learns_by_default_and_predicts_on_strings_and_files(write, tmp_path):
    rows = [
        f"{n % 4},w{n % 7} {'good' if n % 3 else 'bad'} !,{'+-'[not n % 3]}x" for n in range(80)
    ]
    file = write("a.csv", "\n".join(["client,review,mood", *rows]))
    settings = {"text_column": "review", "label_column": "mood", "rounds": 3}
    fs.train(dataset="custom", data=file, out=tmp_path / "run", **settings)
    run, wanted = fs.load_run(tmp_path / "run"), ["+x", "-x"]
    for new in (
        ["Good!", " so BAD "],
        {"review": ["good", "bad"]},
        write("new.txt", "\ufeffgood\r\nbad\r\n"),
        str(write("new.csv", "id;review\n1;good\n2;bad\n")),
        write("new.jsonl", lines({"review": "good"}, {"review": "bad"})),
    ):
        assert run.predict(new).tolist() == wanted
    assert run.evaluate(file)["test_accuracy"] == 1
    with pytest.raises(UsageError, match=r"missing\.csv"):
        run.predict("missing.csv")


def bigram(spec, rngs):
    from flax import nnx

    return nnx.Embed(spec.vocab_size, spec.num_outputs, rngs=rngs)


@pytest.mark.parametrize("with_tokenizer", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_predicts_the_next_token_without_the_tokenizers_folder(
    write, decoder, tmp_path, with_tokenizer
):
    file = write("a.csv", "client,text\n" + "a,w1 w2 ! w3\nb,w4 good\n" * 10)
    settings = {"tokenizer": decoder} if with_tokenizer else {"text_column": "text"}
    fs.train(
        **{"dataset": "custom", "data": file, "model": bigram, "client_lr": 20.0, "rounds": 3},
        **{"out": tmp_path / "run", **settings},
    )
    (decoder / "tokenizer.json").unlink()
    run = fs.load_run(tmp_path / "run", model=bigram)
    assert run.predict(["w1 w2", "w4", "w2 !"]).tolist() == ["!", "good", "w3"]
    assert run.probabilities("w1").shape == (1, len(run.preprocessing.vocabulary))
    # Words follow <bos>, so the first is a target too, and half of those cannot be told.
    assert run.evaluate(file)["test_accuracy"] == (1 if with_tokenizer else 7 / 8)


@pytest.mark.parametrize(
    ("header", "settings", "model"),
    [
        ("client,review,y", {}, "bag_logreg"),
        ("client,review,stars", {}, "reddit_lstm"),
        ("client,review,stars", {"label_column": "stars", "task": "regression"}, "bag_logreg"),
    ],
)
def test_the_default_model_suits_a_table_and_its_prepared_data(write, header, settings, model):
    file = write("a.csv", header + "\na,good,1\na,bad,0\n")
    data = fs.load_data("custom", file, text_column="review", **settings)
    save_store(data, store := file.with_name("store"))
    sources = ({"data": file, "text_column": "review", **settings}, {"data": data}, {"data": store})
    configs = [RunConfig.from_settings({"dataset": "custom", **source}) for source in sources]
    assert {(one.model, one.sgd_rate) for one in configs} == {(model, configs[0].sgd_rate)}


@pytest.mark.slow
def test_a_number_is_learned_from_long_texts_by_default(write, tmp_path):
    stars = np.random.default_rng(0).integers(9, size=200)
    rows = [
        f"{n % 4},{'the ' * 30}{'good ' * k}{'bad ' * (8 - k)},{k}" for n, k in enumerate(stars)
    ]
    file = write("a.csv", "\n".join(["client,text,y", *rows]))
    settings = {"text_column": "text", "task": "regression", "report": False}
    summary = fs.train(dataset="custom", data=file, out=tmp_path / "run", **settings)
    assert summary["test_rmse"] < stars.std() / 3
