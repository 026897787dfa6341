"""ordjax's distributions as NumPyro's."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from ordjax.core.distributions import Ordinal, OrdinalPair


class Outcome(Distribution):
    """A `core.Ordinal` or `core.OrdinalPair`, for `numpyro.sample`. The code -1 is a missing
    outcome.
    """

    pytree_data_fields = ("distribution",)

    def __init__(
        self, distribution: Ordinal | OrdinalPair, *, validate_args: bool | None = None
    ) -> None:
        self.distribution = distribution
        super().__init__(
            distribution.shape,
            (2,) * isinstance(distribution, OrdinalPair),
            validate_args=validate_args,
        )

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> Any:
        outcome = self.distribution
        if isinstance(outcome, Ordinal):
            return constraints.integer_interval(-1, outcome.levels - 1)
        return constraints.independent(
            constraints.integer_interval(
                -1, np.array([outcome.first.levels, outcome.second.levels]) - 1
            ),
            1,
        )

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.distribution.sample(key, sample_shape)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        return self.distribution.log_prob(value)
