"""Exact work savings and guards for sampling."""
