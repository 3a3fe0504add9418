"""Methods x horizons x seeds, with tuning, statistics and a report."""
