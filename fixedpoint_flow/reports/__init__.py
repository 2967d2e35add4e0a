"""Showing results: tables, figures, sentences, pages and model cards."""
