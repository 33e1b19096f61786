"""The fast engine for speech: Whisper's arithmetic, arranged so that the device is kept busy."""
