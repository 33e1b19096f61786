"""Checkers measure outputs and summarise the measurements. Thresholds belong to the gate."""
