"""DAT: Vision Transformer with Deformable Attention (Xia et al., CVPR 2022)."""
