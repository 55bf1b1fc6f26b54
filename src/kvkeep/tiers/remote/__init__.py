"""The pool tier: records in a Valkey, Redis or Mooncake store that a whole fleet shares."""
