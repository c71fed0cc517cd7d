"""How a token is chosen from the model's logits."""
