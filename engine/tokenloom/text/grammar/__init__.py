"""Holds a reply to its layout and its schemas, by saying which tokens may come next."""
