"""One model on several processes: what each rank holds, how they start, and how they end."""
