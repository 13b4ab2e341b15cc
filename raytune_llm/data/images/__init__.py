"""Images: by reference in rows and prompts, and as pixels only where a model reads them."""
