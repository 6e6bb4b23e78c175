"""Memory, time and cost of a run, by arithmetic. Nothing here imports torch or fetches weights."""
