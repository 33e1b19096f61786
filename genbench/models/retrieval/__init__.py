"""Dense retrieval: an embedding model of transformers, a FAISS index, and optionally a cross-encoder."""
