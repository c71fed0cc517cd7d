"""The GGUF container: one file, or a numbered set, with a model's settings, tokenizer and tensors.

`naming` finds the files and `header` parses them. Then `model_spec`, `tokenizer` and `tensors` each take
their share of the header. The `gguf` package is imported only inside functions, so that a model in
safetensors neither needs it nor waits for it.
"""
