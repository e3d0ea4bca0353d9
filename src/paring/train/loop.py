"""The one training loop."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from paring.train.devices import mixed_precision
from paring.train.schedule import Steps

Progress = Callable[[str], None]
AfterStep = Callable[[Mapping[Tensor, Mapping[str, Tensor]]], None]  # it gets Adam's state for each parameter
_Model = TypeVar("_Model", bound=nn.Module)
_Batch = TypeVar("_Batch")

_WARM_UP_STEPS = 10
_AVERAGE_EVERY = 4


class _Objective(nn.Module):
    """The loss as a module, with the trained parameters in an order that every process agrees on."""

    def __init__(self, network: _Model, loss: Callable[[_Model, Any], Tensor]) -> None:
        super().__init__()
        parameters = (parameter for _, parameter in sorted(network.named_parameters()))
        self.trained = nn.ParameterList(filter(_is_trained, parameters))
        self.forward = partial(loss, network)


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.numel() > 0


def train(
    network: _Model,
    batches: Iterator[_Batch],
    loss: Callable[[_Model, _Batch], Tensor],
    *,
    rate: Callable[[float], float],
    steps: Steps,
    progress: Progress,
    faster: Callable[[str], float] = lambda name: 1.0,
    epsilon: float = 1e-8,
    after_step: AfterStep | None = None,
) -> dict[Tensor, Tensor]:
    """Train in place with Adam until the steps or the batches end, and return each trained parameter's momentum.

    The weights that remain are the mean over the second half of the steps, which takes out the noise of the last
    ones. `rate` gets the share of the steps that is done, and `faster` multiplies it for a parameter by its name.
    """
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if _is_trained(parameter):
            by_factor.setdefault(faster(name), []).append(parameter)
    parameters = [parameter for group in by_factor.values() for parameter in group]
    device = parameters[0].device
    groups = [{"params": group, "factor": factor} for factor, group in by_factor.items()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=epsilon, fused=True)
    means = [parameter.detach().clone() for parameter in parameters]
    averaged = 0
    objective: nn.Module = _Objective(network, loss)
    if steps.is_shared:
        objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
    while steps.remain() and (batch := next(batches, None)) is not None:
        with torch.enable_grad(), mixed_precision(device):
            value = objective(batch)
        value.backward()
        warmed_up = min(1.0, (steps.taken + 1) / _WARM_UP_STEPS)
        for group in optimizer.param_groups:
            group["lr"] = rate(steps.done) * group["factor"] * warmed_up
        steps.taken += 1
        if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(optimizer.state)
        if steps.done > 0.5 and steps.taken % _AVERAGE_EVERY == 0:
            averaged += 1
            torch._foreach_lerp_(means, [parameter.detach() for parameter in parameters], 1 / averaged)
        progress(f"step {steps.taken}, loss {value.item():.3f}")
    if averaged:
        torch._foreach_copy_([parameter.detach() for parameter in parameters], means)
    return {parameter: state["exp_avg"] for parameter, state in optimizer.state.items()}
