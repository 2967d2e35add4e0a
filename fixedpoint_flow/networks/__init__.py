"""Flax networks: ELF, LangFlow, the baselines' DiT and GPT-2."""
