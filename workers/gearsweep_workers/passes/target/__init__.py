"""Gears that a given NPU's compiler takes."""
