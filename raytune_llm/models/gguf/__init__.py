"""`export_gguf`: the exported model as llama.cpp and Ollama load it, compared with our own."""
