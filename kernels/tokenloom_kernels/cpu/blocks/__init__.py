"""The CPU's product for block formats. `product.py` says how the parts fit together."""
