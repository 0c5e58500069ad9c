"""DAT++: Spatially Dynamic Vision Transformer with Deformable Attention (Xia et al., 2023)."""
