"""Samplers, from token ids to token ids. sampler.py has the interface, and each engine has a file."""
