"""Type aliases."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

Operand = Any
"""A matrix to multiply by: of NumPy, of JAX or sparse. SciPy's have no types."""
