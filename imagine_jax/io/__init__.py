"""File decoding and encoding, directory listing, and atomic writes."""
