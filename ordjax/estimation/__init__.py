"""The estimator and the status of each fit. It knows nothing of devices or threads."""
