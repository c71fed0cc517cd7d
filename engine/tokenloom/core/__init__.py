"""The engine loop and its scheduler. It deals in token ids, and knows no text or HTTP."""
