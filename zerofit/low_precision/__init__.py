"""What the engine knows of bitsandbytes and torchao. Neither is imported unless the model or the config asks for it.

- A **packed** weight is a frozen, quantised one. Its **parts** are the plain tensors that hold its codes and scales.
- A **wrapper** is a tensor subclass that has no memory of its own, only parts. torchao's weights are wrappers.
  bitsandbytes' are their own codes, with the scales as attributes.
"""
