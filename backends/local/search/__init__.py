"""Search: keywords and embeddings pick candidates, then context, speaker, time and token matches order them."""
