"""MaxViT: Multi-Axis Vision Transformer (Tu et al., ECCV 2022)."""
