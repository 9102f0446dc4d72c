"""Matching questions by meaning. All but `loader` needs the `semantic` extra."""
