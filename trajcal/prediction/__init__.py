"""Next-place models, their training and their evaluation. Needs only torch, NumPy, Numba, Arrow and safetensors."""
