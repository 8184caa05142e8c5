"""One compiler process: its command, pipes, policy and score."""
