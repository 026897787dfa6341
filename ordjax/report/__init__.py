"""Summaries and tables."""
