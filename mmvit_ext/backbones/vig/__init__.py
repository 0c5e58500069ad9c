"""Vision GNN: An Image is Worth Graph of Nodes (Han et al., NeurIPS 2022)."""
