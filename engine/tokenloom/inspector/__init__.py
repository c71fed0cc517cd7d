"""The glass box: a page and its routes, which show the model and the running engine from inside."""
