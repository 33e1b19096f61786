"""MLPerf Inference's submission tree, from run folders. docs/mlperf.md describes it."""
