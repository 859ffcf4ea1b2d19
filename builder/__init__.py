"""Sets up a checkout, builds the image and checks a release."""
