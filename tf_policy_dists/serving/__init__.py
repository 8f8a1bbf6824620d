"""Writing a policy as a SavedModel, LiteRT or ONNX file, and loading one to act."""
