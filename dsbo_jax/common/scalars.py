"""Type aliases for arrays with no axes."""

from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]
Count = Int[Array, ""]
Flag = Bool[Array, ""]
