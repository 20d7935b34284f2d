"""`qwen4exp serve`: OpenAI's HTTP interface, in a thread beside the engine."""
