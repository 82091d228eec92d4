"""What the workers of loaders, environments and pools share. Importing it does not import torch."""
