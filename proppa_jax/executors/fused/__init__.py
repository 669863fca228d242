"""The executor for NVIDIA GPUs: the vector executor's lowering, one lane wide, as PTX."""
