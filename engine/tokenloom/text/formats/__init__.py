"""How each family of models writes a reply. One description drives the prompt, the grammar and the parser."""
