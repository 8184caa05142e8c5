"""Running saved models with LiteRT and ONNX Runtime."""
