"""What changed between two sweeps."""
