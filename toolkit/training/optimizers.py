"""The optimizers that a recipe names. Their learning rates are tensors, and their state is updated in place."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from toolkit.records.recipes import Recipe
from toolkit.training.checkpoints import select_prefixed

# Jordan's quintic Newton-Schulz iteration: it moves every singular value towards 1 in few steps.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 3
# Lower bounds of a tensor's scale for relative learning rates, so that a tensor of zeros can be trained.
MIN_WEIGHT_SCALE = 0.005
MIN_BIAS_SCALE = 0.1

# A step is run uncaptured before it is captured.
warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


class RecipeOptimizer:
    """All the optimizers of a recipe as one. `dtype` is the precision of Muon's orthogonalization."""

    def __init__(self, network: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        self.recipe = recipe
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.optimizers = _create_optimizers(network, self.parameters, recipe, dtype)
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.peak_rates = torch.tensor([group["lr"] for group in groups], device=self.parameters[0].device)
        self.rates = self.peak_rates.clone()
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate  # a view
        self.zero_sum_weights = [network.get_parameter(name) for name in recipe.zero_sum]
        self.relative_rates = _compute_relative_rates(self.parameters, recipe) if recipe.relative_lr else []
        self._previous_values = [parameter.detach().clone() for parameter in self.parameters if recipe.relative_lr]

    def set_lr_multiplier(self, multiplier: float) -> None:
        torch.mul(self.peak_rates, multiplier, out=self.rates)

    @torch.no_grad()
    def step(self) -> None:
        """Clip the gradients, update the parameters, and release the gradients."""
        if self.recipe.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm, foreach=True)
        row_means = [weight.mean(dim=1, keepdim=True) for weight in self.zero_sum_weights]
        parameters: list[Tensor] = [*self.parameters]
        if self.relative_rates:
            torch._foreach_copy_(self._previous_values, parameters)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if self.relative_rates:
            # Rescaling each tensor's update takes one fused call. A parameter group per tensor would take one each.
            torch._foreach_lerp_(
                parameters, self._previous_values, [1 - rate / self.recipe.lr for rate in self.relative_rates]
            )
        # Pooled features are all positive, so an update moves all the weights of a hidden unit in one direction.
        # With many classes, the first steps would deactivate nearly every unit unless the row sums are restored.
        for weight, row_mean in zip(self.zero_sum_weights, row_means, strict=True):
            weight.sub_(weight.mean(dim=1, keepdim=True) - row_mean)

    def state_dict(self) -> dict[str, Tensor]:
        state = {"rates": torch.tensor(self.relative_rates, dtype=torch.float64)} if self.relative_rates else {}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, values in optimizer.state_dict()["state"].items():
                state |= {f"optimizer{optimizer_index}.{index}.{name}": value for name, value in values.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """torch's own method would replace the learning rates by copies."""
        if self.relative_rates:
            self.relative_rates = state["rates"].tolist()
        for optimizer_index, optimizer in enumerate(self.optimizers):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for key, value in select_prefixed(f"optimizer{optimizer_index}.", state).items():
                index, name = key.split(".")
                parameter = parameters[int(index)]
                # Fused optimizers read memory in order, so their state must have the parameter's memory format.
                target = torch.empty_like(
                    parameter if value.shape == parameter.shape else value, device=parameter.device
                )
                optimizer.state[parameter][name] = target.copy_(value)


class FilterMuon(Optimizer):
    """Muon, batched over the filter banks or matrices of one shape. Each keeps its Frobenius norm."""

    def __init__(self, weights: list[nn.Parameter], lr: float, momentum: float, dtype: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            matrices = [_view_as_matrix(weight) for weight in group["params"]]
            gradients = torch.stack([_view_as_matrix(weight.grad) for weight in group["params"]])
            state = self.state[group["params"][0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = torch.add(gradients, state["velocity"], alpha=group["momentum"], out=state["velocity"])
            update = _orthogonalize(gradients.add_(velocity, alpha=group["momentum"]).to(self.dtype))
            weights = torch.stack(matrices)
            norms = weights.norm(dim=(1, 2), keepdim=True)
            weights.addcmul_(update, norms * group["lr"], value=-(len(matrices[0]) ** -0.5))
            torch._foreach_copy_(matrices, weights.mul_(norms / weights.norm(dim=(1, 2), keepdim=True)).unbind())


def list_muon_filters(network: nn.Module, recipe: Recipe) -> list[nn.Parameter]:
    """The weights of the 3x3 convolutions that Muon trains."""
    parameters = network.get_submodule(recipe.muon_layers).parameters()
    return [parameter for parameter in parameters if parameter.ndim == 4 and parameter.shape[-1] == 3]


def _view_as_matrix(weight: Tensor) -> Tensor:
    """A channels-last filter bank as [filters, values], sharing its memory."""
    return weight.movedim(1, -1).view(len(weight), -1)


def _orthogonalize(matrices: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _create_optimizers(
    network: nn.Module, parameters: list[nn.Parameter], recipe: Recipe, dtype: torch.dtype
) -> list[Optimizer]:
    if recipe.optimizer == "sgd":
        decay = recipe.weight_decay
        return [SGD(parameters, recipe.lr, recipe.momentum, weight_decay=decay, nesterov=True, fused=True)]
    optimizers: list[Optimizer] = []
    adam_lr = recipe.lr
    if recipe.optimizer == "muon":
        muon_weights = [*list_muon_filters(network, recipe), *map(network.get_parameter, recipe.muon_matrices)]
        optimizers.append(FilterMuon(muon_weights, recipe.lr, recipe.momentum, dtype))
        excluded = set(muon_weights)
        parameters = [parameter for parameter in parameters if parameter not in excluded]
        adam_lr = recipe.adam_lr
    # Batch norm's scales are near 1, so a learning rate that suits the weights would barely change them.
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    norm_parameters = {parameter for norm in norms for parameter in norm.parameters()}
    by_rate = defaultdict(list)
    for parameter in parameters:
        by_rate[adam_lr * recipe.norm_rate if parameter in norm_parameters else adam_lr].append(parameter)
    groups = [{"params": group, "lr": rate} for rate, group in by_rate.items()]
    capturable = parameters[0].is_cuda
    adam = AdamW(groups, eps=recipe.adam_epsilon, weight_decay=recipe.weight_decay, fused=True, capturable=capturable)
    return [*optimizers, adam]


def _compute_relative_rates(parameters: list[nn.Parameter], recipe: Recipe) -> list[float]:
    """A peak learning rate per tensor, in proportion to its root mean square.

    Adam's updates have one magnitude, but pretrained weights differ a hundredfold by layer and by network.
    """
    scales = torch.stack([parameter.detach().square().mean().sqrt() for parameter in parameters]).tolist()
    rates = torch.logspace(1, 0, len(parameters), base=recipe.first_layer_rate, device="cpu").mul(recipe.lr).tolist()
    return [
        rate * max(scale, MIN_WEIGHT_SCALE if parameter.ndim > 1 else MIN_BIAS_SCALE)
        for parameter, scale, rate in zip(parameters, scales, rates, strict=True)
    ]
