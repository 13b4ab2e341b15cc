"""Configs of LLaMA-Factory, ms-swift, TRL and verl: each key is translated, ignored or refused."""
