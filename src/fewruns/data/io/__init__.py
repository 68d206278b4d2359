"""Parsers for text files, workbooks and their columns."""
