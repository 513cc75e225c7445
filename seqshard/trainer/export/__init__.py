"""The trained model as a stock one: its weights, the configs that training has changed, and its source's files."""
