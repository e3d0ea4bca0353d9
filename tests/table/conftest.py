import numpy as np
import pandas as pd
import pytest

import paring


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
