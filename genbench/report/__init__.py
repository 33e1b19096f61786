"""Comparisons, costs and pages. They read run folders, and never import torch."""
