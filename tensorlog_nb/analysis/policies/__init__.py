"""Analyses of a policy's actions, rewards and feature vocabulary."""
