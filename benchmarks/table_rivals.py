"""CatBoost, XGBoost and TabM on a split's labelled rows. Each returns its predictions for the test rows."""

import copy

import numpy as np
import pandas as pd
from table_cases import Split

_TABM_PATIENCE = 16  # epochs
_TABM_MOST_STEPS = 2000


def _categorical(rows: pd.DataFrame) -> list[str]:
    return list(rows.select_dtypes("category").columns)


def catboost(split: Split, seed: int) -> np.ndarray:
    """300 trees, its own handling of categories, and otherwise its defaults."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    categorical = _categorical(split.labelled)
    train, test = (
        rows.assign(**{name: rows[name].cat.codes for name in categorical}) for rows in (split.labelled, split.test)
    )
    kind = CatBoostRegressor if split.regression else CatBoostClassifier
    model = kind(iterations=300, random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False)
    return model.fit(train, split.labels, cat_features=categorical).predict(test, thread_count=1)


def xgboost(split: Split, seed: int) -> np.ndarray:
    """Its defaults, with its own handling of categories."""
    from xgboost import XGBClassifier, XGBRegressor

    train, test = (rows.set_axis(range(rows.shape[1]), axis=1) for rows in (split.labelled, split.test))
    options = {"enable_categorical": True, "random_state": seed, "n_jobs": 1}
    if split.regression:
        return XGBRegressor(**options).fit(train, split.labels).predict(test)
    classes, numbers = np.unique(split.labels, return_inverse=True)
    return classes[XGBClassifier(**options).fit(train, numbers).predict(test)]


def tabm(split: Split, seed: int) -> np.ndarray:
    """32 members of 2 layers of 128, on normal quantiles and one-hot categories, stopped early on 20% of the rows."""
    import torch
    from tabm import TabM

    torch.manual_seed(seed)
    train, test = (torch.tensor(part, dtype=torch.float32) for part in _tabm_features(split, seed))
    if split.regression:
        mean, spread = split.labels.mean(), split.labels.std()
        labels = torch.tensor((split.labels - mean) / spread, dtype=torch.float32)
    else:
        labels = torch.tensor(split.labels)
    outputs = 1 if split.regression else int(labels.max()) + 1
    model = TabM.make(n_num_features=train.shape[1], d_out=outputs, n_blocks=2, d_block=128)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=3e-4, fused=True)
    held, fitted = torch.randperm(len(train)).tensor_split([len(train) // 5])

    @torch.no_grad()
    def predict(rows: torch.Tensor) -> torch.Tensor:
        members = torch.cat([model.eval()(batch) for batch in rows.split(256)])
        return members.mean(1).ravel() if split.regression else members.softmax(2).mean(1).log()

    loss = torch.nn.functional.mse_loss if split.regression else torch.nn.functional.cross_entropy
    best, kept, waited, steps = np.inf, None, 0, 0
    while waited < _TABM_PATIENCE and steps < _TABM_MOST_STEPS:
        for batch in fitted[torch.randperm(len(fitted))].split(32 if len(fitted) < 1000 else 256):
            members = model.train()(train[batch]).flatten(0, 1).squeeze(1)
            loss(members, labels[batch].repeat_interleave(model.k)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        waited += 1
        if (score := float(loss(predict(train[held]), labels[held]))) < best:
            best, kept, waited = score, copy.deepcopy(model.state_dict()), 0
    model.load_state_dict(kept)
    predictions = predict(test).numpy()
    return predictions * spread + mean if split.regression else predictions.argmax(1)


def _tabm_features(split: Split, seed: int) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

    quantiles = QuantileTransformer(
        n_quantiles=min(max(len(split.labels) // 30, 10), 1000), output_distribution="normal", random_state=seed
    )
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _categorical(split.labelled)),
        remainder=make_pipeline(SimpleImputer(keep_empty_features=True), quantiles),
    )
    # Its authors add this noise, so that tied values don't all land in one tail.
    numbers = split.labelled.select_dtypes("number")
    noisy = numbers + np.random.default_rng(seed).normal(0, 1e-5, numbers.shape)
    encoder.fit(split.labelled.assign(**noisy))
    return encoder.transform(split.labelled), encoder.transform(split.test)
