"""One file for each operation. To add one, write its file and list it under its caller."""

from . import (
    attention,
    linear,
    matmul,
    moments,
    norm_terms,
    pack_filters,
    pack_keys,
    stage,
    staged_conv,
    winograd_input,
    winograd_output,
)

VAE_OPERATIONS = tuple(
    module.OPERATION
    for module in (winograd_input, winograd_output, matmul, moments, norm_terms, pack_filters, stage, staged_conv)
)
ATTENTION_OPERATIONS = (pack_keys.OPERATION, attention.OPERATION)
LINEAR_OPERATIONS = (linear.OPERATION, linear.FP8_OPERATION)
OPERATIONS = (*VAE_OPERATIONS, *ATTENTION_OPERATIONS, *LINEAR_OPERATIONS)
VARIANTS = {variant.name: variant for operation in OPERATIONS for variant in operation.variants}
