import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ordjax.core import newton
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Information


@jax.jit
def damping(curvature):
    none, zeros = jnp.zeros(0), jnp.zeros(2)
    information = Information(
        none, none, jnp.zeros((0, 2)), jnp.eye(2) + curvature * (1 - jnp.eye(2))
    )
    criterion = newton.Criterion(zeros == 0, zeros + 1, 1.0, jnp.zeros((2, 2)), zeros)
    derivatives = Derivatives(jnp.zeros(()), zeros + 1, information)
    return newton.advance(newton.begin(zeros, zeros), derivatives, criterion)[0].damping


@pytest.mark.parametrize("deficit", [-0.5, 1e-12, 3e-7, 0.02, 5, 1e9])
def test_the_damping_is_the_least_power_of_ten_that_does(deficit):
    """The least eigenvalue is minus the deficit, and a damping d adds 2 d."""
    with jax.enable_x64(True):
        found = float(damping(np.float64(1 + deficit)))
    assert found == 0 if deficit < 0 else deficit / 2 < found < 10 * deficit / 2
