"""Day-ahead forecasts of each cell's traffic volume.

Counts are arranged by local day (`daily_counts`). At each midnight the recent days are decomposed into profiles and
levels (`decomposition`), which give the `features` of a quantile `network`. `models` calibrates its output and provides
the baselines and Chronos-2. `backtest` issues and scores the forecasts, and `alerts` derives alerts and anomalies.
"""
