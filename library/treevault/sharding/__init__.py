"""Saves that many processes make together."""
