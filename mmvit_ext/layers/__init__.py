"""Modules that several families share. Maps are [B, H, W, C] throughout."""
