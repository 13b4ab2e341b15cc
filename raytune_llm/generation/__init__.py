"""Sampling from a model: our own continuous-batching engine, vLLM, or an external server.

sampler.py             requests from any thread, weight versions, text (detokenizer.py)
  engine.py            one step: schedule, run, sample (or vllm_engine.py)
    scheduler.py       which tokens to compute, and their KV slots (slot_manager.py)
    model_runner.py    the forward pass (kv_cache, decode_attention, cuda_graphs, fused_layers)
    sampling.py        from logits to the next token, within a grammar if there is one (grammar.py)
"""
