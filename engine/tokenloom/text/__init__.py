"""Between text and token ids: chat templates on the way in, decoding and stop strings on the way out."""
