"""The likelihood with its random effects integrated out, in NumPy around the row function."""
