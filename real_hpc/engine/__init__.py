"""Generate, infer and train on one layout."""
