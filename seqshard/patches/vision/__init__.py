"""Images, video and audio: their place in a batch, and their encoders split over an SP group."""
