"""Workloads turn samples into outputs. They know nothing of LoadGen or run folders."""
