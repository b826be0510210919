"""The gradient's norm and the optimizer's update, element-wise or on full tensors."""
