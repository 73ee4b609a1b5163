import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data


def row(age, work, school, race, income):
    rest = f"Single, Sales, Wife, {race}, Male, 0, 0, 40, Peru"
    return f"{age}, {work}, 1, {school}, 9, {rest}, {income}\n"


@pytest.fixture
def adult(tmp_path, write):
    train = row(20, "?", "11th", "White", "<=50K") + row(
        40, "Private", "Doctorate", "Black", ">50K"
    )
    write("adult.data", train + row(30, "Private", "Masters", "White", "<=50K") + "\n")
    write(
        "adult.test.gz", "|1x3 Cross validator\n" + row(50, "Army", "Doctorate", "White", ">50K.")
    )
    return tmp_path


def test_fcfls_form_is_one_hot_without_the_sensitive_column(adult):
    data = load_data("adult", adult, variant="fcfl", sensitive_column="race")
    names, train = data.preprocessing.feature_names, data.splits["train"]
    assert (data.client_ids.tolist(), train.sizes.tolist()) == (["doctorate", "other"], [1, 2])
    assert not any(name.startswith(("race", "age")) for name in names)
    assert train.fields["x"][:, names.index("workclass=Private")].tolist() == [1, 0, 1]
    assert train.fields["x"].sum(axis=1).tolist() == [7, 6, 7]
    assert (train.fields["y"].tolist(), train.fields["sensitive"].tolist()) == (
        [1, 0, 0],
        [0, 1, 1],
    )
    assert data.splits["test"].sizes.tolist() == [1, 0]
    assert data.server_test["y"].tolist() == [1]


def test_the_full_form_is_standardized_and_takes_other_clients(adult):
    data = load_data("adult", adult, client_column="race")
    assert data.client_ids.tolist() == ["White", "Black"]
    assert data.server_test["x"][0, 0] == pytest.approx((50 - 30) / (200 / 3) ** 0.5)


def test_a_file_cut_in_its_last_label_is_refused(adult):
    file = adult / "adult.data"
    file.write_text(file.read_text()[:-4])
    with pytest.raises(UsageError, match=r"adult.data, line 3: the income"):
        load_data("adult", adult)


def test_a_missing_number_is_named_unless_it_is_imputed(adult, write):
    write("adult.test.gz", row("?", "Army", "Doctorate", "White", ">50K."))
    with pytest.raises(UsageError, match=r"test.gz, line 1, client 'doctorate'.*'age' is missing"):
        load_data("adult", adult)
    assert load_data("adult", adult, impute="mean").server_test["x"][0, 0] == 0
