"""The seam between the estimator and all that uses a fit. Nothing above it imports the engine.

- `Estimates` hold what was estimated, and no rows.
- `Response` predicts and samples from them.
- `Fitted` adds the rows and their independent units, and refits them.
- `Job` fits many data sets, in chunks.
"""
