"""Verified static-shape variants of whole model zoos."""
