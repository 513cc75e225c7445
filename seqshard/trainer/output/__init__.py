"""The output folder: who may write there, what must not be replaced, and how a model's files arrive."""
