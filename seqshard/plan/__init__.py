"""Size a run from a model's config alone: a rank's memory, the bytes that it sends, and the settings that fit.

Import the modules themselves. `choices` and `writing` need no torch.
"""
