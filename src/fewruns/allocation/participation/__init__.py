"""Choosing which users or tasks take part. Once they are fixed, the problem is an ordinary allocation."""
