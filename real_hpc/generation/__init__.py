"""Samples responses with continuous batching over a pool of KV pages."""
