"""From files to token sequences with labels. Nothing here imports torch."""
