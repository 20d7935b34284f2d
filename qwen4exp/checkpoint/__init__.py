"""Read a folder of safetensors into the model."""
