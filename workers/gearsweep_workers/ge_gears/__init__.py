"""Gears of uncompiled GE graphs, by way of what each operator means in ONNX."""
