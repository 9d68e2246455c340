"""The names in a model that was opened to draw tokens."""

SEEDS, SETTINGS, TOKENS = "kvfuse.seeds", "kvfuse.settings", "kvfuse.tokens"
LAST_LOGITS = "kvfuse.last_logits"
VOCABULARY_KEY = "kvfuse.vocabulary"
LAST_ONLY_KEY = "kvfuse.last_only"  # present if only a step's last token can be drawn from
LOGIT_COUNTS = ("logits_to_keep", "num_logits_to_keep")
