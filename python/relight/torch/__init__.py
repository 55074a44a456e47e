"""PyTorch training in which a GPU fault costs at most one batch. docs/training.md describes it."""

from ._transaction import transaction

__all__ = ["transaction"]
