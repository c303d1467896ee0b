"""Forecasts of traffic volumes and of traffic classes (Lippi, Mamei and Zambonelli 2018) per cell."""
