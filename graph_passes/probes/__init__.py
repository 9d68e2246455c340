"""What a subgraph computes: shown on made-up steps, and proved from its ops."""
