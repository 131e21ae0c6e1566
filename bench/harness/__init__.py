"""What the benchmark commands share: models, contenders, timers, workers and result rows."""
