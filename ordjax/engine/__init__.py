"""Runs the estimator on arrays of many data sets, and takes care of the ones that are hard."""
