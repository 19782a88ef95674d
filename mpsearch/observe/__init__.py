"""What running the FP32 model shows: its outputs, its ranges, the kinds of its outputs, and its choices."""
