"""MLPerf's scenarios, on LoadGen. A driver never asks which task it is running."""
