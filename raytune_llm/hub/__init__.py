"""Where models' files come from, and go to: folders, Hugging Face and ModelScope."""
