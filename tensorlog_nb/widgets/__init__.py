"""Interactive widgets. Each renders its output and controls from one immutable state."""
