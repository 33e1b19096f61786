"""Stable Diffusion XL, through diffusers."""
