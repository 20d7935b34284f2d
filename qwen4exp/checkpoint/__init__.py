"""Give the model its weights, from a folder of safetensors or from a seed."""
