"""Quality-gated benchmarks of video, image and speech generation.

The command line and the run folder are the public interface. Every module is internal.
"""

__version__ = "0.1.0"
