"""Muon, the optimizers that a run may name, and stepping each weight on one rank."""
