"""A weight that a model holds in two places."""

import torch

from graphsplit.guards.guard_set import ModuleGuards


def test_layouts_are_not_read_again_until_the_tie_ends():
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6))
    model[1].weight = model[0].weight
    modules = ModuleGuards()
    guards, _ = modules.current(model)
    check, key = guards._have_same_layouts, guards.interned_key
    assert modules.current(model)[0]._have_same_layouts is check
    model[1].weight = torch.nn.Parameter(torch.randn(3, 6))
    assert modules.current(model)[0].interned_key is not key
