"""Running the gears that a sweep wrote. This needs no Ray, and not even ONNX."""
