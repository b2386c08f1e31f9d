"""Environments written in JAX. The rest of `environments` imports JAX only when it receives one."""
