"""Folders of several models: each goes through the pipeline or the check on its own."""
