"""Whisper, through openai-whisper."""
