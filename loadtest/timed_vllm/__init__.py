"""Real vLLM servers with no GPU: the forward pass is replaced by a wait as long as an engine profile says."""
