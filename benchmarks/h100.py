"""XLA's compiler for an H100, on a machine without one. It needs `pip install ".[cuda]"`."""

import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_929_347_584,
    "cuda_compute_capability": "{ major: 9 }",
}
MEMORY = 0.75 * _CARD["device_memory_size"]
"""The share that JAX takes by default."""
_LAUNCH = re.compile(r"%(\S+) = (.*?) (?:fusion|custom-call|copy|sort)\(")
_ARRAY = re.compile(r"(?:pred|[a-z](\d+))\[([\d,]*)\]")


class Counts(NamedTuple):
    launches: int
    """In a Newton step, with the body of each inner loop and each library call counted once."""
    trips: int
    """The most of any loop whose length is fixed."""
    scratch: int
    written: int
    """The bytes of those launches' results, but for those that update a larger array in place."""


def compiled(function, arguments):
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    target = (
        f'gpu_device_info {{ {card} }} platform_name: "CUDA" device_description_str: "NVIDIA H100" '
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 13 }"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    where = jax.NamedSharding(jax.sharding.Mesh(np.array(topology.devices), "gpu"), jax.P())
    with jax.enable_x64(True):
        shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=where), arguments
        )
        return jax.jit(function).lower(*shapes).compile()


def counts(executable):
    text = executable.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    fused = set(re.findall(r" fusion\(.*?calls=%([\w.-]+)", text))
    step = [body for name, body in bodies.items() if name not in fused and "newton_step" in body]
    step = [
        body for body in step if "parameter(0)" in body and body not in text[text.index("ENTRY") :]
    ]
    trips = map(int, re.findall(r'known_trip_count":\{"n":"(\d+)"', text))
    launches = [launch for body in step for launch in _LAUNCH.findall(body)]
    results = "".join(shapes for name, shapes in launches if not re.search("scatter|update", name))
    return Counts(
        len(launches),
        max(trips, default=1),
        executable.memory_analysis().temp_size_in_bytes,
        sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for bits, shape in _ARRAY.findall(results)
        ),
    )
