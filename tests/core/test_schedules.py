import numpy as np
import optax
import pytest

import fedjax_sim as fs


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"lr_schedule": "cosine:20:0.1"}, optax.cosine_decay_schedule(0.5, 20, 0.1)),
        ({"lr_schedule": "step:7"}, optax.exponential_decay(0.5, 7, 0.1, staircase=True)),
        (
            {"lr_schedule": "multistep:5,12:0.5"},
            optax.piecewise_constant_schedule(0.5, {5: 0.5, 12: 0.5}),
        ),
        (
            {"lr_schedule": "cosine:20", "warmup_rounds": 5},
            optax.join_schedules(
                [optax.linear_schedule(0.1, 0.5, 4), optax.cosine_decay_schedule(0.5, 15)], [5]
            ),
        ),
    ],
)
def test_named_schedules_equal_optax(settings, reference):
    server = {f"server_{name}": value for name, value in settings.items()}
    for name, given in (("client_lr", settings), ("server_lr", server)):
        training = fs.Training(**{name: 0.5}, **given)
        rates = [training.hparams(round)[name] for round in range(25)]
        np.testing.assert_allclose(rates, reference(np.arange(25)), atol=1e-7)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("cosin", "Did you mean 'cosine'"),
        ("step", "should read step:EVERY"),
        ("step:0", "at least 1"),
        ("step:5:2", "at most 1"),
        ("multistep:5;6", "should read multistep"),
        ("cosine:3", "ends within its 3 rounds of warm-up"),
        (max, "goes in place of the rate itself"),
    ],
)
def test_a_wrong_schedule_is_named(schedule, message):
    with pytest.raises(fs.UsageError, match=message):
        fs.Training(lr_schedule=schedule, warmup_rounds=3)


def test_a_cosine_without_a_run_needs_its_length():
    with pytest.raises(fs.UsageError, match="needs its length"):
        fs.Training(lr_schedule="cosine").hparams(0)
