"""What the families of diffusers pipelines share."""
