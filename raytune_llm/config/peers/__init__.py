"""The keys of LLaMA-Factory and ms-swift: each is translated, reported as idle, or refused."""
