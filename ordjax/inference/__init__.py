"""Intervals, tests and effects, as functions of a fit."""
