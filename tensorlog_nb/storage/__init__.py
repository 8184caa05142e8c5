"""File discovery, decompression, verified rereads and atomic writes."""
