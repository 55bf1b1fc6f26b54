"""SGLang: an external linker for its radix cache."""
