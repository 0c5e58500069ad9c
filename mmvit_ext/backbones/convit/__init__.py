"""ConViT: Vision Transformers with Soft Convolutional Inductive Biases (ICML 2021)."""
