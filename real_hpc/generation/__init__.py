"""Samples responses with a continuous batcher over a pool of KV pages."""
