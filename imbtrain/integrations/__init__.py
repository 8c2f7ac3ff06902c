"""Adapters for other libraries: Hugging Face's Trainer, and imbalanced-learn's pipelines."""
