"""One file for each operation. To add one, write its file and list it under its caller."""

from . import matmul, moments, norm_terms, pack_filters, stage, staged_conv, winograd_input, winograd_output

VAE_OPERATIONS = tuple(
    each.OPERATION
    for each in (winograd_input, winograd_output, matmul, moments, norm_terms, pack_filters, stage, staged_conv)
)
OPERATIONS = (*VAE_OPERATIONS,)
VARIANTS = {each.name: each for operation in OPERATIONS for each in operation.variants}
