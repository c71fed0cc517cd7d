"""Several engines behind one address, on Ray Serve. It needs the `ray` extra."""
