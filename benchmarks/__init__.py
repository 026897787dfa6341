"""Times ordjax beside its peers: `python -m benchmarks`."""
