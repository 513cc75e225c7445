"""Images and video: their place in a batch, and the vision encoder split over an SP group."""
