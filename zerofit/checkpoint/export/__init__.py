"""Weights as safetensors, for programs that know nothing of zerofit.

An exported tensor need not be one of the model's: a library may save fused experts one by one. A **recipe** says, as
data, how it is made from them. `tracing` finds the recipes, and `recipes` follows them.
"""
