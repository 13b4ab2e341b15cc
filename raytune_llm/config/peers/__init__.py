"""Configs of LLaMA-Factory and ms-swift: each key is translated, ignored or refused."""
