"""The verify stage: running a gear beside its untouched source."""
