"""Scenarios, simulation studies and power."""
