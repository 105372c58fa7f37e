"""Reads the forms that earlier releases wrote."""
