"""MLPerf's three benchmarks: their definitions, audits, submissions and published results."""
