"""Fused NPU ops in plain, differentiable torch."""
