"""What a run would take on this machine, worked out without its weights. docs/estimate.md gives the method."""
