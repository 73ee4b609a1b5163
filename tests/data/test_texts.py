import json

import h5py
import numpy as np
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.export import export
from fedjax_sim.data.loading import load_data, rearrange
from fedjax_sim.data.new_data import read_new_data
from fedjax_sim.data.saved_partitions import save_partition
from fedjax_sim.data.sets import reddit
from fedjax_sim.data.store import save_store

NOTICE = "<<THIS ELECTRONIC VERSION OF THE WORKS IS\nWITH PERMISSION.  ONE\nTWO\nTHREE.>>\n"


def play(title, opening, going_on, end="THE END"):
    speeches = "".join(
        f"{opening}{name}. {name[0]} says {n},\n{going_on}and  goes on.\n"
        for n in range(12)
        for name in ("KING", "FIRST LORD")
    )
    body = f"ACT I. SCENE 1.\n\n{speeches}{opening}PAGE. {'Once. ' * 30}\n{NOTICE}"
    return f"\n1601\n\n{title}\n\nby William Shakespeare\n\n{body}\n{end}\n{NOTICE}"


POEM = "THE SONNETS\n\nby William Shakespeare\n\n" + "  A line of verse,\n" * 9 + "THE END\n"
BOOK = POEM + play("LOVE'S WAY", "  ", "    ") + play("THE COMEDY", "", "  ")
KING = "".join(f"K says {n}, and goes on. " for n in range(12))


def spelled(data, tokens, between=""):
    return [between.join(data.vocabulary[token] for token in row) for row in tokens]


def test_the_book_is_cut_into_roles_with_their_play_as_group(write):
    data = load_data(
        "shakespeare", write("pg.txt", "\ufeff" + BOOK.replace("\n", "\r\n")), split="1"
    )
    roles = ["LOVE_S_WAY_KING", "LOVE_S_WAY_FIRST_LORD", "THE_COMEDY_KING", "THE_COMEDY_FIRST_LORD"]
    assert data.client_ids.tolist() == roles
    assert data.groups.tolist() == ["LOVE'S WAY"] * 2 + ["THE COMEDY"] * 2
    for client in (0, 2):
        own = data.splits["train"].client(client)
        assert spelled(data, own["x"]) == [KING[at : at + 80] for at in range(len(KING) - 80)]
        assert spelled(data, [own["y"]]) == [KING[80:]]
    assert (data.num_classes, data.vocab_size, data.scaling) == (80, 80, None)
    assert spelled(data, data.preprocessing.apply([KING])) == [KING[-80:]]


def test_no_test_window_touches_a_training_character(write):
    data = load_data("shakespeare", file := write("pg.txt", BOOK), split="0.5,0.5")
    train, test = (data.splits[name] for name in ("train", "test"))
    last_targets = train.fields["x"].starts[train.offsets[1:] - 1] + 80
    assert (test.fields["x"].starts[test.offsets[:-1]] == last_targets + 1).all()
    assert data.notes == ("pg.txt has only 2 of the edition's 36 plays.",)
    for settings in ({"split_by": "example"}, {"split": "0.5,0.5", "split_gap": 79}):
        assert "overlap" in load_data("shakespeare", file, **settings).notes[1]
    by_play = load_data("shakespeare", file, split_by="group")
    assert len(set(by_play.groups[by_play.splits["test"].sizes > 0])) == 1


def test_a_saved_partition_or_an_unsplit_store_keeps_the_plays_and_the_gap(tmp_path, write):
    data = load_data("shakespeare", file := write("pg.txt", BOOK), split="0.5,0.5")
    save_partition(data, tmp_path / "roles.json")
    save_store(load_data("shakespeare", file, split="1"), tmp_path / "store")
    for again in (
        load_data("shakespeare", file, partition=f"file:{tmp_path / 'roles.json'}"),
        load_data("shakespeare", tmp_path / "store", split="0.5,0.5"),
    ):
        assert again.fingerprint == data.fingerprint
        np.testing.assert_array_equal(again.groups, data.groups)


@pytest.mark.parametrize(
    ("book", "message"),
    [
        (BOOK.replace("by William Shakespeare", "Contents"), "no play under"),
        (BOOK.replace("KING. ", "KING.\n").replace("LORD. ", "LORD.\n"), "not laid out"),
        (POEM + play("A PLAY", "  ", "   "), "not laid out"),
        (BOOK.replace("THE COMEDY\n\nby William Shakespeare", "THE COMEDY"), "has no byline"),
        (BOOK[:-200], "cut short: THE COMEDY"),
    ],
    ids=["no bylines", "names on their own line", "other indent", "a byline short", "cut"],
)
def test_another_edition_is_refused(write, book, message):
    with pytest.raises(UsageError, match=message):
        load_data("shakespeare", write("pg.txt", book))


def test_windows_written_in_full_are_stored_once(write, write_leaf):
    order = [*range(100), 7, 150, 151]
    x, y = [KING[at : at + 80] for at in order], [KING[at + 80] for at in order]
    rows = "".join(f'K,"{window}","{target}"\n' for window, target in zip(x, y, strict=True))
    table = write("a.csv", "character_id,x,y\n" + rows.replace('" "', " "))
    for file in (write_leaf("a.json", {"K": (x, y)}), table):
        data = load_data("shakespeare", file, split="1")
        train = data.splits["train"].fields
        assert (spelled(data, train["x"][:]), spelled(data, train["y"][:, None])) == (x, y)
        assert len(train["x"].tokens) == 179 + 80 + 81
    with pytest.raises(UsageError, match="client 'B': each x must have 80"):
        load_data("shakespeare", write_leaf("a.json", {"K": (x, y), "B": (["short"], ["a"])}))


def test_tffs_speeches_are_cut_into_windows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["examples/KING/snippets"] = [
            KING[:45].replace(", ", ",\n").encode(),
            KING[45:].encode(),
        ]
        file["examples/PAGE/snippets"] = [b"Too short."]
    data = load_data("shakespeare", tmp_path / "a.h5", split="1")
    assert data.client_ids.tolist() == ["KING"]
    assert spelled(data, data.splits["train"].fields["x"][:1]) == [KING[:80]]


TWEETS = [("4", "007", "Good, good café!"), ("0", "7", "it's BAD"), ("2", "007", "so good")]


def published(tweets):
    return "".join(f'"{y}","1","Mon","NO_QUERY","{user}","{text}"\n' for y, user, text in tweets)


def test_every_form_of_sent140_gives_the_same_data(write, write_leaf):
    with_header = "Text;User;Target\n" + "".join(f"{t};{u};{y}\n" for y, u, t in TWEETS)
    x = [["1", "Mon", "NO_QUERY", user, text, "training"] for _, user, text in TWEETS]
    leaf = write_leaf("a.json", {"007": ([x[0], x[2]], [1, 0]), "7": ([x[1]], [0])})
    marked = write("b.csv", with_header.encode("utf-8-sig"))
    with pytest.raises(UsageError, match=r"b.csv is not text in the expected encoding"):
        load_data("sent140", marked)
    raw = write("a.csv", published(TWEETS).encode("latin-1"))
    for file, encoding in ((raw, None), (marked, "utf-8"), (leaf, None)):
        data = load_data("sent140", file, split="1", sequence_length=4, encoding=encoding)
        assert any("Latin-1" in note for note in data.notes) == (file == raw)
        train = data.splits["train"]
        assert (data.client_ids.tolist(), train.fields["y"].tolist()) == (["007", "7"], [1, 0, 0])
        assert data.vocabulary == ("<pad>", "<unk>", "good", ",", "bad", "café", "it's", "so")
        assert train.fields["x"].tolist() == [[2, 3, 2, 5], [7, 2, 0, 0], [6, 4, 0, 0]]
    assert data.preprocessing.apply(["So new"]).tolist() == [[7, 1, 0, 0]]
    with pytest.raises(UsageError, match=r"line 2, client 'b': the polarity"):
        load_data("sent140", write("a.csv", published([TWEETS[0], ("3", "b", "x")])))


def test_a_vocabulary_comes_from_training_rows_or_a_text_file(write):
    file = write("a.csv", published(("4", f"u{i}", f"shared only{i}") for i in range(10)))
    data = load_data("sent140", file, sequence_length=2)
    assert (data.vocab_size, data.splits["test"].fields["x"].tolist()) == (12, [[2, 1]])
    assert load_data("sent140", file, vocab_size=5).vocab_size == 5
    glove = write("glove.txt", "the 0.1 0.2\nshared 0.3 0.4\n")
    assert load_data("sent140", file, vocabulary=glove).vocabulary[2:] == ("the", "shared")
    glove.write_text("other\n")
    assert load_data("sent140", file, vocabulary=glove).vocabulary[2:] == ("other",)
    with pytest.raises(UsageError, match="vocabulary before any split"):
        rearrange(load_data("sent140", file, split="1"), split_by="client")
    with pytest.raises(UsageError, match="pickle"):
        load_data("sent140", file, vocabulary=write("vocab.pck", b"\x80\x03"))


def comment(author, time, body=None, subreddit=None):
    body = body or f"Day{time} we both saw r/cats &amp; u/bob at https://a.b/c, didn\u2019t we?"
    record = {"body": body, "author": author, "subreddit": subreddit or f"s{time % 2}"}
    return json.dumps(record | {"created_utc": time}) + "\n"


COMMENTS = "".join(
    [comment(author, time) for time in (3, 0, 4, 1, 2) for author in ("ann", "bob", "ReplyBot")]
    + [comment("few", time) for time in range(4)]
    + [comment("ann", 9, "too short"), comment("ann", 9, "I am a bot, beep beep")]
    + [comment("ann", 9, subreddit="AskReddit")]
)


def test_reddit_is_filtered_chunked_and_split_by_time_between_comments(write):
    data = load_data("reddit", write("RC_2017-12", COMMENTS))
    assert data.client_ids.tolist() == ["ann", "bob"]
    assert [split.sizes.tolist() for split in data.splits.values()] == [[6, 6], [2, 2], [2, 2]]
    test = data.splits["test"].client(0)
    words = "<unk> we both saw <subreddit> & <user> at <url> didn't we ?"
    assert " ".join(spelled(data, test["x"], " ")) == f"<bos> {words}" + " <pad>" * 7
    assert " ".join(spelled(data, test["y"], " ")) == f"{words} <eos>" + " <pad>" * 7
    groups = data.splits["train"].client(0)["group"]
    assert [data.preprocessing.group_names[g] for g in groups] == [
        "s0",
        "s0",
        "s1",
        "s1",
        "s0",
        "s0",
    ]
    assert data.num_classes == data.vocab_size


def test_reddits_small_size_and_faults(write, monkeypatch):
    monkeypatch.setattr(reddit, "SMALL_USERS", 1)
    assert load_data("reddit", write("a.json", COMMENTS), size="small").num_clients == 1
    with pytest.raises(UsageError, match=r"a.jsonl, line 22, client 'ann'"):
        load_data("reddit", write("a.jsonl", COMMENTS[:-10]))
    with pytest.raises(UsageError, match="No author"):
        load_data("reddit", write("a.jsonl", comment("ann", 0)))


def test_reddit_from_leafs_json(write_leaf):
    x = [["<BOS>", *"abcdefghi"], ["<EOS>"] + ["<PAD>"] * 9]
    y = {"subreddit": "cats", "target_tokens": [[*"abcdefghi", "<EOS>"], ["<PAD>"] * 10]}
    data = load_data("reddit", write_leaf("a.json", {"1": ([x], [y])}), split="1")
    assert spelled(data, data.splits["train"].fields["y"]) == ["abcdefghi<eos>"]


@pytest.mark.parametrize("format", ["leaf", "parquet"])
@pytest.mark.parametrize(
    ("dataset", "name", "content"),
    [
        ("shakespeare", "a.txt", BOOK),
        ("sent140", "a.csv", published([*TWEETS[1:], ("4", "c", "good one")])),
        ("reddit", "a.jsonl", COMMENTS),
    ],
    ids=["shakespeare", "sent140", "reddit"],
)
def test_text_survives_an_export(tmp_path, write, dataset, name, content, format):
    data = load_data(dataset, write(name, content), split="0.5,0.5")
    export(data, tmp_path / "out", format)
    again = load_data(dataset, tmp_path / "out")
    assert sorted(again.client_ids) == sorted(data.client_ids)
    assert again.vocabulary == data.vocabulary
    for part, split in data.splits.items():
        for key, column in split.fields.items():
            np.testing.assert_array_equal(again.splits[part].fields[key][:], column[:])
    new = read_new_data(tmp_path / "out", data).splits["train"]
    for key, column in data.splits["test"].fields.items():
        np.testing.assert_array_equal(new.fields[key][:], column[:])
