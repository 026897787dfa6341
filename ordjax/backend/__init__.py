"""Runs Newton's method and the row functions on the hardware. It decides nothing statistical."""
