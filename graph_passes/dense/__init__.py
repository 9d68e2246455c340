"""The passes for everything between the attention layers."""
