"""Weights as safetensors under the model's own names, for programs that know nothing of zerofit."""
