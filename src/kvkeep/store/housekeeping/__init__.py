"""What a store does beside its requests, so that an operator can see and erase what it keeps."""
