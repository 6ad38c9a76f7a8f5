"""TensorRT engines: building them, and running them."""
