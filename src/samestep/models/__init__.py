"""Building and exporting torchvision, timm and Hugging Face models."""
