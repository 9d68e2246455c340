"""A model's own settings, from its configs, as transformers reads them."""
