"""Offline RL datasets: logged episodes from tables, Minari or `record`."""
