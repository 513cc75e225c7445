"""From a YAML recipe to a trainer, and through to the saved model. `schema` needs no torch."""
