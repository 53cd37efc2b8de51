"""Ascend Graph Engine (GE) files: containers, dumps, and their graphs."""
