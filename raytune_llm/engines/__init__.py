"""Engines turn losses into weight updates: plain torch, or DeepSpeed. Only they know about ZeRO."""
