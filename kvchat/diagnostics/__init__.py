"""Comparing strategies, and checking strategies and kernels."""
