"""Keeping norms and sums within the range of hardware that computes in float16."""
