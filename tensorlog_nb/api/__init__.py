"""The public functions and the public `Log`. Each imports its layer on the first call."""
