"""How XLA is asked to compile the engine's functions. The options apply to those alone."""

from typing import Any

import jax

_TUNED = {
    # By default XLA leaves half of an AVX-512 register empty.
    "xla_cpu_prefer_vector_width": 512,
    # Both passes split operations that are only a block long, and our threads have the cores.
    "xla_disable_hlo_passes": "cpu-parallel-estimator-assigner,tree_reduction_rewriter",
}
# JAX 0.10 still has XLA's older CPU code generator, which compiles in half the time.
_HASTY = (
    {"xla_cpu_use_fusion_emitters": False}
    if jax.__version_info__ < (0, 11)
    else {"xla_backend_optimization_level": 1}
)


def jit(function: Any, *, small: bool = True) -> Any:
    """`jax.jit`, favouring a short compilation over a short run if the work is small."""
    return jax.jit(function, compiler_options=_TUNED | _HASTY if small else _TUNED)
