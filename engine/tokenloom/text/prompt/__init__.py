"""The way in: a conversation or a raw text becomes the token ids that the model continues."""
