"""Compiled kernels: their sources, the builder, and the calls into them.

`builder` and `toolchain` do not import torch, so that setup.py can use them to prebuild.
"""
