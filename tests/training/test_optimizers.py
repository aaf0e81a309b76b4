"""The optimizers against reference implementations."""

import copy

import numpy as np
import torch
from torch import nn

from toolkit.records.recipes import Recipe
from toolkit.training.optimizers import FilterMuon, RecipeOptimizer


def orthogonalize_by_svd(matrix):
    """Three steps of the quintic iteration, applied to the singular values."""
    left, singular_values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        singular_values = 3.4445 * singular_values - 4.7750 * singular_values**3 + 2.0315 * singular_values**5
    return left * singular_values @ right


def test_muon_matches_nesterov_momentum_orthogonalized_by_svd():
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (8, 4, 3, 3), (6, 8, 3, 3)]
    weights = [nn.Parameter(torch.randn(shape).to(memory_format=torch.channels_last)) for shape in shapes]
    expected = [weight.detach().flatten(1).double().numpy() for weight in weights]
    velocities = [np.zeros_like(matrix) for matrix in expected]
    optimizer = FilterMuon(weights, lr=0.1, momentum=0.6, dtype=torch.float32)
    for _ in range(4):
        for weight, matrix, velocity in zip(weights, expected, velocities, strict=True):
            weight.grad = torch.randn_like(weight)
            gradient = weight.grad.flatten(1).double().numpy()
            velocity[:] = 0.6 * velocity + gradient
            norm = np.linalg.norm(matrix)
            matrix -= 0.1 * norm / len(matrix) ** 0.5 * orthogonalize_by_svd(gradient + 0.6 * velocity)
            matrix *= norm / np.linalg.norm(matrix)
        optimizer.step()
    for weight, matrix in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.detach().flatten(1), matrix, atol=1e-4)


def test_relative_rates_match_adamw_with_a_parameter_group_per_tensor():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 3))
    reference = copy.deepcopy(network)
    recipe = Recipe("test", "adam", 1, 1, 0.05, "default", weight_decay=0.1, relative_lr=True, first_layer_rate=0.3)
    optimizer = RecipeOptimizer(network, recipe, torch.float32)
    optimizer.set_lr_multiplier(0.5)
    parameter_rates = zip(reference.parameters(), optimizer.relative_rates, strict=True)
    adam = torch.optim.AdamW(
        [{"params": [parameter], "lr": rate / 2} for parameter, rate in parameter_rates], weight_decay=0.1
    )
    for inputs in torch.randn(10, 8, 5):
        for module in (network, reference):
            module(inputs).square().mean().backward()
        optimizer.step()
        adam.step()
        adam.zero_grad()
    assert len(set(optimizer.relative_rates)) == 4
    torch.testing.assert_close(network.state_dict(), reference.state_dict())
