"""Weights that stock would dequantize on every call, kept in spare memory."""
