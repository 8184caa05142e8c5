"""Elements as HTML with inline styles, which an untrusted notebook preserves."""
