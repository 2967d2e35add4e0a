"""Flax networks: ELF, LangFlow and GPT-2."""
