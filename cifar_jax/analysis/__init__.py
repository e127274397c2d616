"""What a trained net can tell about images."""
