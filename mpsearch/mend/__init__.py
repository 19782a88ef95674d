"""Exact rewrites and scales that let more layers leave FP32."""
