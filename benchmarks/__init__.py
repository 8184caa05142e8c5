"""Each benchmark times us and a peer in turns, in one run, and prints a Markdown table."""
