"""Any causal language model of transformers, and the counting of tokens that another system wrote."""
