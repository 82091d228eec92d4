"""A made-up passenger list, and the inputs that the documented rules make of it."""

import numpy as np
import pandas as pd
import pytest

from helpers.command import forward, metadata

QUICK = ["--hidden", 4, "--epochs", 1]


def passengers(rows=200, seed=0):
    """It has an id, the label second, names that all differ, categories, tickets, and gaps."""
    chance = np.random.default_rng(seed)
    numbers = range(1000 * seed + 1, 1000 * seed + rows + 1)
    sex = chance.choice(["male", "female"], rows)
    table = pd.DataFrame(
        {
            "PassengerId": numbers,
            "Survived": (sex == "female").astype(int),
            "Pclass": chance.integers(1, 4, rows),
            "Name": [f'Family{"abc"[n % 3] * (n % 4)}, Mx. Given{n} "Nick"' for n in numbers],
            "Sex": sex,
            "Age": np.where(chance.random(rows) < 0.2, np.nan, chance.integers(2, 140, rows) / 2),
            "Ticket": [f"{'PC ' * (n % 4 == 0)}{17000 + 7 * n}" for n in numbers],
            "Fare": chance.integers(20, 900, rows) / 4,
            "Cabin": [f"C{n}" if n % 5 == 2 else None for n in numbers],
            "Embarked": chance.choice(list("SSCQ"), rows),
        }
    )
    table.loc[[rows // 3, rows - 2], "Embarked"] = None
    return table


def inputs(table, training):
    """What pandas makes of `table`, by rules that it learns from `training`."""
    columns = [
        table.Pclass.fillna(training.Pclass.mean()),
        *(table.Sex.str.lower() == sex for sex in ["female", "male"]),
        table.Age.fillna(training.Age.mean()),
        table.Age.isna(),
        table.Fare.fillna(training.Fare.mean()),
        table.Cabin.isna(),
        *(table.Embarked.replace({"S.": "S", "\uff31": "Q"}) == port for port in "CQS"),
        table.Embarked.isna(),
    ]
    return np.column_stack(columns).astype(float)


def chances(table, training):
    """The probability of each row's likelier class."""
    assert metadata()["classes"] == ["0", "1"]
    logits = np.exp(forward(inputs(table, training)))
    return pytest.approx(list(logits.max(1) / logits.sum(1)), abs=1e-5)
