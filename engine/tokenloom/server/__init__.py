"""The HTTP server: its routes, who may call them, its log and metrics, and the life of its process."""
