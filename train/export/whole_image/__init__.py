"""`describe` as one ONNX graph: the twins of the detector and the cutter, around a network's own graph."""
