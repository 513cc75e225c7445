"""Refuse a model that would not be exact on a shard."""
