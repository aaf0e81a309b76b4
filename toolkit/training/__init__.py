"""Recipes, the training loop, checkpoints and folds."""
