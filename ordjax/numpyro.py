"""ordjax's distributions as NumPyro's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from ordjax.core.distributions import Ordinal, OrdinalPair
from ordjax.core.likelihood import every_cell
from ordjax.errors import ModelError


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

    @property
    def _margins(self) -> list[Ordinal]:
        outcome = self.distribution
        return [outcome] if isinstance(outcome, Ordinal) else [outcome.first, outcome.second]

    def validate_args(self, strict: bool = True) -> None:
        """Refuse cuts that do not fall. Unless `strict`, those that are being traced pass."""
        for margin in self._margins:
            if not isinstance(margin.cuts, jax.core.Tracer):
                cuts = np.asarray(margin.cuts)
                if np.isnan(cuts).any() or (cuts[..., 1:] > cuts[..., :-1]).any():
                    raise ModelError(
                        "The cuts must fall along their last axis, and not be NaN. For rising "
                        "thresholds, as NumPyro's own distributions take, pass -thresholds."
                    )
            elif strict:
                raise RuntimeError("Cannot validate arguments inside jitted code.")

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> Any:
        highest = np.array([margin.levels - 1 for margin in self._margins])
        if not self.event_shape:
            return constraints.integer_interval(-1, highest.item())
        return constraints.independent(constraints.integer_interval(-1, highest), 1)

    @property
    def has_enumerate_support(self) -> bool:
        """NumPyro can sum out only a site whose values are single numbers."""
        return not self.event_shape

    def enumerate_support(self, expand: bool = True) -> Array:
        """Every code, or pair of codes, on a first axis."""
        cells = every_cell(tuple(margin.levels for margin in self._margins)).T
        values = jnp.asarray(cells).reshape(-1, *[1] * len(self.batch_shape), *self.event_shape)
        return jnp.broadcast_to(values, (len(cells), *self.shape())) if expand else values

    @property
    def mean(self) -> Array:
        """Of the codes."""
        means = [jnp.broadcast_to(margin.mean(), self.batch_shape) for margin in self._margins]
        return jnp.stack(means, -1).reshape(self.shape())

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.distribution.sample(key, sample_shape)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        return self.distribution.log_prob(value)
