"""`qwen4exp bench`: whole engine steps, beside their memory floor and beside transformers."""
