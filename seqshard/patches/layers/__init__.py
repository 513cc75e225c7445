"""A base family for each kind of layer that needs a forward of our own. A hybrid derives from several."""
