"""Running trained models on images of any size, and on files."""
