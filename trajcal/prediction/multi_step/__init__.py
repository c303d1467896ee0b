"""Multi-step forecasting of each user's place in future half-hour slots."""
