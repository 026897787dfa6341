"""Seeded data for the benchmarks."""

import numpy as np
import pandas as pd


def frame(rows, columns, levels=5, pair=False, seed=0):
    """Normal covariates x0, x1, ..., an outcome y, and with `pair` an associated outcome z."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((columns, rows))
    signal, noise = x.sum(0) / np.sqrt(columns), rng.logistic(size=rows)
    data = {f"x{i}": column for i, column in enumerate(x)}
    latents = {"y": signal + noise}
    if pair:
        latents["z"] = signal / 2 + 0.5 * noise + 0.85 * rng.logistic(size=rows)
    for name, latent in latents.items():
        data[name] = np.searchsorted(np.quantile(latent, np.arange(1, levels) / levels), latent)
    return pd.DataFrame(data, copy=False)


def groups(count, rows, columns, **keywords):
    return frame(count * rows, columns, **keywords).assign(group=np.arange(count).repeat(rows))


def uneven(count, columns):
    """Groups of 30 to 30,000 rows, evenly spread on the log scale."""
    sizes = np.random.default_rng(1).permutation(np.geomspace(30, 30_000, count).astype(int))
    return frame(sizes.sum(), columns).assign(group=np.arange(count).repeat(sizes))


def failing(count, rows, columns, share):
    """Groups with a dummy. In a share of them it separates the data, or is constant."""
    data = groups(count, rows, columns)
    dummy, fate = np.arange(len(data)) % 10 == 0, data["group"] % 200
    dummy &= (fate >= 200 * share) | ((data["y"] == 4) & (fate % 5 > 0))
    return data.assign(x0=dummy.astype(float))


def two_arms(levels):
    return pd.DataFrame({"x": np.repeat([0, 1], levels), "y": np.tile(np.arange(levels), 2)})


def terms(data):
    return " + ".join(name for name in data if name.startswith("x"))


def matrix(data):
    return data[terms(data).split(" + ")].to_numpy()


def survey(rows, seed=0):
    """Numbers, factors and two associated outcomes, y of five levels and z of four."""
    rng = np.random.default_rng(seed)
    data = frame(rows, 6, pair=True, seed=seed)
    return data.assign(
        z=np.minimum(data["z"], 3),
        arm=rng.choice(["control", "treated"], rows),
        region=rng.choice(["east", "north", "south", "west"], rows),
        site=rng.integers(max(rows // 25, 30), size=rows),
    )
