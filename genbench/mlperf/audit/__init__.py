"""MLPerf's compliance tests. docs/mlperf.md gives the rules."""
