"""Text to speech: Piper's voices, and the models of transformers."""
