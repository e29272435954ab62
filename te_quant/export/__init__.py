"""Checkpoints for serving stacks, one file for each format."""
