"""Finetuning a language model."""
