"""What the tests share: models, runners and oracles. Nothing here is a test."""
