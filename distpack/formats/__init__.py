"""The file formats that distpack writes and reads back."""
