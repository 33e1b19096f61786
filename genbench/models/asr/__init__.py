"""Any other speech recognition model of transformers."""
