# NVIDIA, and AMD with ROCm.
device: cuda
precision: bf16-mixed
