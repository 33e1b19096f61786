"""What a run would take on this machine, found without its weights. docs/estimate.md gives the method."""
