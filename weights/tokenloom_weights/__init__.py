"""Finds a checkpoint, checks it, and hands its tensors to the decoder under one set of names."""
