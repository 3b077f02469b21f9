"""Measures of panoramas."""
