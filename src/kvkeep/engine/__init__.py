"""`Engine`: transformers models on kvkeep's own pages."""
