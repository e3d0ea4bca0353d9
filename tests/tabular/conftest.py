import numpy as np
import pandas as pd
import pytest

import paring
from paring.tabular import examples, finetuning


def make_customers(count, seed):
    """Whether one stays follows from the spend, the plan and, a little, the date."""
    generator = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "id": np.arange(count) + 1000 * seed,
            "Spend": generator.lognormal(7, 1, count).round(2),
            "Visits": generator.poisson(4, count).astype(float),
            "Plan": generator.choice(["basic", "plus", "pro"], count),
            "Joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.integers(1500, size=count), "D"),
        }
    )
    rows.loc[generator.random(count) < 0.1, "Visits"] = np.nan
    worth = 2 * (np.log(rows.Spend) - 7) + 2 * (rows.Plan == "pro") + (rows.Joined.dt.year - 2022) / 4
    worth += generator.normal(0, 0.3, count)
    return rows, pd.Series(np.where(worth > 0.5, "stays", "leaves"), name="Outcome"), 100 * worth.rename("Worth") + 5000


def make_orders(customers, size):
    """`size` rows for each customer. Whether one churns is a coin flip."""
    generator = np.random.default_rng(0)
    surnames = ["".join(generator.choice(list("abcdefgh"), 6)) for _ in range(customers)]
    people = pd.DataFrame(
        {
            "email": [f"{surname}{number}@example.com" for number, surname in enumerate(surnames)],
            "name": [f"Kim Surname{surname}" for surname in surnames],
            "number": generator.permutation(customers),
            "code": [f"K{number}" for number in range(customers)],
            "salary": generator.uniform(30_000, 90_000, customers).round(2),
            "born": (np.datetime64("1971-01-01") + generator.permutation(12_000)[:customers]).astype(str),
            "churned": generator.choice(["yes", "no"], customers),
        }
    )
    rows = people.loc[people.index.repeat(size)].reset_index(drop=True)
    return rows.assign(amount=generator.lognormal(4, 1, len(rows)).round(2))


@pytest.fixture(scope="session")
def orders():
    return make_orders


@pytest.fixture
def few_rounds(monkeypatch):
    """Fits use one round in two folds."""
    monkeypatch.setattr(finetuning, "MOST_ROUNDS", 1)
    monkeypatch.setattr(examples, "FOLDS", 2)


@pytest.fixture
def quick(small, few_rounds):
    """The network alone, with one round in two folds."""
    return small | {"blend": False, "compare": False}


@pytest.fixture(scope="session")
def customers():
    return make_customers


@pytest.fixture(scope="session")
def small():
    """Settings that train in a moment."""
    return {"width": 32, "depth": 2, "pretrain_steps": 10, "random_state": 0}


@pytest.fixture(scope="session")
def classifier(small):
    rows, outcome, _ = make_customers(400, 0)
    return paring.ScarfClassifier(**small).fit(rows[:150], outcome[:150], X_unlabeled=rows[150:])


@pytest.fixture(scope="session")
def regressor(small):
    rows, _, worth = make_customers(400, 0)
    return paring.ScarfRegressor(**small, compare=False).fit(rows, worth.where(rows.index < 150))


@pytest.fixture(scope="session")
def table_folder(classifier, tmp_path_factory):
    return classifier.save(tmp_path_factory.mktemp("table") / "model")
