"""The hot functions. They take channels-last tensors and import torch alone."""
