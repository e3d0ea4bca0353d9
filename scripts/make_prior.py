"""Makes the stop rule's prior from simulated studies, in about two minutes.

python scripts/make_prior.py
"""

import json
from collections.abc import Callable

import numpy as np
import torch
from optuna.distributions import FloatDistribution

from paring.tuning.forecast import HORIZON, PRIOR_FILE, signs, yardstick
from paring.tuning.space import Array, Space

STUDIES = 1600
HIDDEN_UNITS = 8
LOOKS = 6  # at each study


def log_uniform(chance: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(chance.uniform(np.log(low), np.log(high))))


def landscape(chance: np.random.Generator, size: int) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """An error as tuning meets it: a few parameters that matter, plateaus, bumps, noise, and whole mistakes.

    The first function is its smooth part, which a good sampler comes to know.
    """
    weights = chance.dirichlet(np.full(size, log_uniform(chance, 0.3, 3)))
    centre, power = chance.uniform(-0.1, 1.1, size), chance.uniform(1.5, 4)
    one_sided = chance.random(size) < 0.3  # past some value, more of it does no harm
    waves = chance.normal(0, log_uniform(chance, 2, 12), (size, 8)) * np.sqrt(weights * size)[:, None]
    phases, bumps = chance.uniform(0, 2 * np.pi, 8), log_uniform(chance, 1e-3, 0.5)
    depth, plateau = log_uniform(chance, 0.03, 60), log_uniform(chance, 0.2, 10)
    noise = log_uniform(chance, 3e-4, 0.1)
    mistakes = log_uniform(chance, 15, 2000) if chance.random() < 0.4 else 1e9
    offset = chance.choice([0, 1, log_uniform(chance, 3, 100)], p=[0.8, 0.07, 0.13])

    def trend(points: Array) -> Array:
        away = np.where(one_sided, np.maximum(0, np.sign(centre - 0.5) * (centre - points)), np.abs(points - centre))
        return (2 * away) ** power @ weights

    def errors(points: Array) -> Array:
        height = trend(points) + bumps * (1 + np.sin(points @ waves + phases).mean(1))
        error = 1 + depth * plateau * np.tanh(height / plateau)
        if offset != 1:  # which makes one that tends to 0, and has no noise
            error = np.round(error * chance.lognormal(0, noise, len(points)) * mistakes) / mistakes
        return error - offset

    return trend, errors


def study(chance: np.random.Generator, trials: int) -> tuple[Array, Array]:
    """The points and scores of a search that is anything from blind to greedy.

    It runs the best three of the settings that it screens, by a view of the trend that clears as it goes on.
    """
    size = int(chance.integers(2, 13))
    trend, errors = landscape(chance, size)
    screened = int(chance.choice([3, 10, 30, 100]))
    exploring = 1.0 if chance.random() < 0.15 else chance.uniform(0.05, 0.7)
    reach, leaders, shrinking = log_uniform(chance, 0.05, 0.4), int(chance.integers(1, 10)), chance.uniform(0, 0.6)
    points = chance.random((10, size))
    scores = errors(points)
    while len(scores) < trials:
        parents = points[chance.choice(scores.argsort()[:leaders], screened)]
        near = parents + reach * (10 / len(scores)) ** shrinking * chance.standard_t(4, parents.shape)
        new = np.where(chance.random((screened, 1)) < exploring, chance.random(parents.shape), near.clip(0, 1))
        new = new[np.argsort((trend(new) + 1e-6) * chance.lognormal(0, 10 / len(scores) ** 0.5, screened))[:3]]
        points, scores = np.vstack([points, new]), np.append(scores, errors(new))
    return points, scores


def examples(chance: np.random.Generator) -> tuple[Array, Array]:
    """What was to be seen at some moments of each study, and the gain that followed."""
    features, gains = [], []
    for _ in range(STUDIES):
        points, scores = study(chance, 230 if chance.random() < 0.9 else 800)
        space, shape = Space(), None
        space.learn_axes({str(column): FloatDistribution(0, 1) for column in range(points.shape[1])})
        for count in np.sort(chance.integers(15, len(scores) - HORIZON, LOOKS)):
            seen, shape = signs(scores[:count], space, points[:count], shape)
            unit = yardstick(scores[:count])
            features.append(seen)
            gains.append(min(1.0, (scores[:count].min() - scores[: count + HORIZON].min()) / unit))
    return np.array(features), np.array(gains)


def fit(features: Array, gains: Array) -> dict[str, list[float]]:
    """By Poisson loss, whose optimum is the mean gain, however rare and large the gains are."""
    torch.manual_seed(0)
    centre, scale = features.mean(0), features.std(0)
    standard, wanted = torch.tensor((features - centre) / scale).float(), torch.tensor(gains).float()
    weights = {
        "direct": torch.zeros(len(centre)),
        "inner": 0.2 * torch.randn(len(centre), HIDDEN_UNITS),
        "inner_bias": torch.zeros(HIDDEN_UNITS),
        "outer": 0.1 * torch.randn(HIDDEN_UNITS),
        "bias": wanted.mean().log(),
    }
    optimizer = torch.optim.LBFGS(
        [it.requires_grad_() for it in weights.values()], max_iter=200, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        hidden = torch.tanh(standard @ weights["inner"] + weights["inner_bias"])
        logs = standard @ weights["direct"] + hidden @ weights["outer"] + weights["bias"]
        value = (logs.exp() - wanted * logs).mean() / wanted.mean()
        value = value + 1e-3 * sum(weights[name].square().sum() for name in ("direct", "inner", "outer"))
        value.backward()
        return value

    optimizer.step(loss)
    fitted = {"centre": centre, "scale": scale} | {name: it.detach().double().numpy() for name, it in weights.items()}
    return {name: numbers.round(4).tolist() for name, numbers in fitted.items()}


if __name__ == "__main__":
    prior = fit(*examples(np.random.default_rng(0)))
    lines = ",\n".join(f' "{name}": {json.dumps(numbers)}' for name, numbers in prior.items())
    PRIOR_FILE.write_text(f"{{\n{lines}\n}}\n")
