"""Files of named tensors, such as checkpoints. Each is one observation, read on demand."""
