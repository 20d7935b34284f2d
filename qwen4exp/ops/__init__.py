"""The model's ops, one to a file, each with its plain torch reference."""
