"""The catalog: every metric that a precondition or a claim may name."""

MACHINE = {
    "is_gfx1151": "1 on that chip",
    "shares_host_memory": "1 where the device and the system use one pool",
    "convolution_unfolds": "1 where torch unfolds convolutions: with MIOpen or oneDNN off",
    "vae_in_fp32": "1 where our decode computes in fp32 by default",
    "has_kernels": "1 with a GPU on which our kernels can run",
}
"""Recorded in a trace, and read by `doctor` from the machine that it runs on."""

WORKLOAD = {
    "seconds": "median wall time of the untraced runs",
    "peak_bytes": "median peak extra memory of those runs",
    "flops": "floating-point operations in products and convolutions",
    "bytes_moved": "bytes that the operations read and write, whether or not a cache serves them",
    "operations": "torch operations that are not views",
    "convolution_share": "share of the operations' time that is spent in convolutions",
    "attention_tokens": "the length of the longest attention",
    "repeated_row_share": "share of a prompt's rows that repeat its last one",
    "frames": "frames in the clip",
}
"""Known only from a trace."""

COSTS = ("seconds", "peak_bytes", "flops")
"""What a gain may be claimed in. None of them may get worse by over 5%."""
