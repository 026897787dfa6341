"""Many fits of one model: groups, resamples and scans."""
