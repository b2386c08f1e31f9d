"""Measuring a trained agent."""
