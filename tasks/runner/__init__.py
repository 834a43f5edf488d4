"""The runner: it plans, skips finished work, fans out, retries and records, for every stage alike."""
