"""The Python peers. Each takes a frame, and returns the call to time."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import matrix


def statsmodels(data):
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    return lambda: (
        OrderedModel(data["y"], matrix(data), distr="logit")
        .fit(method="bfgs", maxiter=500, disp=False)
        .llf
    )


def _newton(loglik, start, *arrays):
    """Plain JAX: Newton's method with `jax.hessian` of the whole log-likelihood."""

    def step(state):
        params = state[0]
        hessian = jax.hessian(loglik)(params, *arrays)
        move = jnp.linalg.solve(hessian, jax.grad(loglik)(params, *arrays))
        return params - move, abs(move).max(), hessian

    params, _, hessian = jax.lax.while_loop(
        lambda state: state[1] > 1e-6, step, (start, jnp.inf, jnp.eye(len(start)))
    )
    return loglik(params, *arrays), jnp.sqrt(jnp.diag(jnp.linalg.inv(-hessian))), params


def _above(params, x, y):
    """P(Y >= y) and P(Y >= y + 1), from intercepts and slopes."""
    cuts, shift = (
        jnp.concatenate([jnp.array([50.0]), params[: -x.shape[1]], jnp.array([-50.0])]),
        x @ params[-x.shape[1] :],
    )
    return jax.nn.sigmoid(cuts[y] + shift), jax.nn.sigmoid(cuts[y + 1] + shift)


def _cumulative(params, x, y):
    return jnp.log(jnp.subtract(*_above(params, x, y))).sum()


def _global_odds(params, x, y, z):
    first, second, association = jnp.split(
        params, np.array([1, 2]) * ((len(params) - x.shape[1] - 1) // 2)
    )
    odds = jnp.exp(association[0] + x @ association[1:])

    def both(u, v):
        linear = 1 + (u + v) * (odds - 1)
        return 2 * odds * u * v / (linear + jnp.sqrt(linear**2 - 4 * odds * (odds - 1) * u * v))

    (u, next_u), (v, next_v) = _above(first, x, y), _above(second, x, z)
    return jnp.log(both(u, v) - both(next_u, v) - both(u, next_v) + both(next_u, next_v)).sum()


def plain_jax(data):
    """Its arrays are already on the device. Two outcomes start from their marginal fits."""
    jax.config.update("jax_enable_x64", True)
    x, levels = jnp.array(matrix(data)), data["y"].max() + 1
    outcomes = [jnp.array(data[name].to_numpy()) for name in "yz" if name in data]
    start = jnp.concatenate([jnp.log(levels / jnp.arange(1.0, levels) - 1), jnp.zeros(x.shape[1])])

    def one(x, y):
        return _newton(_cumulative, start, x, y)[:2]

    def two(x, y, z):
        margins = [_newton(_cumulative, start, x, own)[2] for own in (y, z)]
        return _newton(
            _global_odds, jnp.concatenate([*margins, jnp.zeros(x.shape[1] + 1)]), x, y, z
        )[:2]

    if "group" in data:
        count = data["group"].nunique()
        solve, arrays = (
            jax.jit(jax.vmap(one)),
            (x.reshape(count, -1, x.shape[1]), outcomes[0].reshape(count, -1)),
        )
    else:
        solve, arrays = jax.jit(one if len(outcomes) == 1 else two), (x, *outcomes)
    return lambda: jax.block_until_ready(solve(*arrays))[0]


def loss_and_gradient(log_prob, data):
    """The call that differentiates a log-likelihood in each row's predictor and in the cuts."""
    arrays = (
        jnp.array(matrix(data).sum(1), "float32"),
        jnp.linspace(-2, 2, data["y"].max()),
        jnp.array(data["y"].to_numpy()),
    )
    step = jax.jit(jax.value_and_grad(lambda *arrays: log_prob(*arrays).sum(), (0, 1)))
    return lambda: jax.block_until_ready(step(*arrays))[0]


def numpyro(data):
    from numpyro.distributions import OrderedLogistic

    return loss_and_gradient(lambda shift, cuts, y: OrderedLogistic(shift, cuts).log_prob(y), data)
