"""relight for PyTorch: see docs/training.md for transactions, and docs/serving.md for weights."""

from ._read_only import read_only, writable
from ._transaction import transaction

__all__ = ["read_only", "transaction", "writable"]
