"""MLPerf's scenarios, on LoadGen. A driver never asks which workload it is running."""
