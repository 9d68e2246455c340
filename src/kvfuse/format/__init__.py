"""The fused model's file: its ops, its layout record, and reading it. It imports no other part."""
