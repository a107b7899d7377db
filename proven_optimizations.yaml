# One entry for each optimization that the pack ships. `python -m rocm_ninodes prove` checks it, and docs/ledger.md explains it.
# A range is for the piece of work in the entry's fixture, on the device that it names. None is from a gfx1151.
format: 1
optimizations:
  - id: winograd-convolution
    status: measured
    bottleneck_type: compute
    technique: Winograd F(6, 3) in fp32
    description: A 6x6 patch of outputs takes 64 products for each channel pair, in place of 324.
    advice: Decode and encode with the ROCm VAE nodes, or put ROCm Tune VAE before other nodes.
    source_citation: >-
      Lavin and Gray, Fast Algorithms for Convolutional Neural Networks, arXiv:1509.09308;
      rocm_ninodes/operations/convolution/winograd.py
    preconditions:
      - {metric: vae_in_fp32, op: "==", threshold: 1}
      - {metric: convolution_share, op: ">=", threshold: 0.5}
    failure_modes:
      - It rounds too coarsely for 16 bits, so it runs in fp32 only.
      - On a small picture, transforming the filters costs more than it saves. The race then picks another algorithm.
    measured_speedup_range: {metric: seconds, low: 1.5, high: 6, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/winograd-convolution/baseline.db
      optimized_db: benchmarks/fixtures/winograd-convolution/optimized.db
      description_md: benchmarks/fixtures/winograd-convolution/description.md
    tests:
      - tests/unit/test_engine.py::test_every_algorithm_decodes_an_image_of_any_size
    captures:
      - data/captured/seeded/flux-NinodesVAEDecode.pkl
      - data/captured/seeded/sd15-NinodesVAEDecode.pkl

  - id: layers-in-blocks
    status: measured
    bottleneck_type: memory_transfer
    technique: Tiling inside each layer
    description: >-
      Norm, SiLU and the convolution run on one block with its halo, so torch unfolds a block and never a whole layer.
      Statistics come from the whole picture, so blocks cannot show.
    advice: Use ROCm VAE Decode in place of stock's tiled decode. It needs no overlap and shows no seams.
    source_citation: rocm_ninodes/operations/convolution/gathering.py
    preconditions:
      - {metric: convolution_unfolds, op: "==", threshold: 1}
    failure_modes:
      - Two whole activations stay in memory. If they do not fit, the node falls back to blended tiles.
    measured_speedup_range: {metric: peak_bytes, low: 4, high: 20, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/layers-in-blocks/baseline.db
      optimized_db: benchmarks/fixtures/layers-in-blocks/optimized.db
      description_md: benchmarks/fixtures/layers-in-blocks/description.md
    tests:
      - tests/comfyui/test_image_vae.py::test_a_half_dark_latent_in_small_tiles_equals_the_untiled_decode
    captures:
      - data/captured/seeded/flux-NinodesVAEDecode.pkl

  - id: folded-upsampling
    status: measured
    bottleneck_type: compute
    technique: Upsampling folded into its convolution
    description: >-
      After nearest upsampling a 3x3 filter sees only 2x2 source pixels, so the upsampled layer is never made.
    advice: >-
      In 16 bits our decode still saves work in the upsampling layers. Try both precisions with `python -m rocm_ninodes bench`.
    source_citation: rocm_ninodes/operations/convolution/direct.py
    preconditions:
      - {metric: convolution_share, op: ">=", threshold: 0.5}
    failure_modes:
      - It holds only for nearest-neighbour upsampling by 2.
    measured_speedup_range: {metric: flops, low: 2, high: 2.25, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/folded-upsampling/baseline.db
      optimized_db: benchmarks/fixtures/folded-upsampling/optimized.db
      description_md: benchmarks/fixtures/folded-upsampling/description.md
    tests:
      - tests/unit/test_engine.py::test_winograd_and_folded_upsampling_save_multiplications

  - id: narrow-output
    status: measured
    bottleneck_type: memory_transfer
    technique: One GEMM and shifted sums for a layer with few outputs
    description: >-
      The last layer multiplies each pixel once by all nine filter positions, and adds shifted slices, with no
      unfolding.
    advice: Without MIOpen, stock's last layer unfolds gigabytes to make three channels. Ours does not.
    source_citation: >-
      Vasudevan, Anderson and Gregg, Parallel Multi Channel Convolution using General Matrix Multiplication,
      arXiv:1704.04428; rocm_ninodes/operations/convolution/direct.py
    preconditions:
      - {metric: convolution_unfolds, op: "==", threshold: 1}
    failure_modes:
      - A good convolution library can be faster. The race then keeps it.
      - It multiplies a block's halo too, which adds 6% to this layer's operations in a CPU's small blocks.
    measured_speedup_range: {metric: seconds, low: 2, high: 30, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/narrow-output/baseline.db
      optimized_db: benchmarks/fixtures/narrow-output/optimized.db
      description_md: benchmarks/fixtures/narrow-output/description.md
    tests:
      - tests/unit/test_engine.py::test_every_algorithm_decodes_an_image_of_any_size

  - id: streamed-video
    status: measured
    bottleneck_type: mixed
    technique: Streaming frames through causal layers
    description: Each layer carries two frames, and a few frames at a time go into an output that is allocated once.
    advice: For WAN, use ROCm VAE Decode at any length. Temporal tiles are not needed, and would flicker.
    source_citation: rocm_ninodes/vae/stream.py
    preconditions:
      - {metric: convolution_unfolds, op: "==", threshold: 1}
      - {metric: frames, op: ">=", threshold: 5}
    failure_modes:
      - The carried frames grow with the picture's area. If they do not fit, the node falls back to blended tiles.
      - Blocks are multiples of 6 pixels, so a picture of about 100 pixels may take more multiplications than in stock.
    measured_speedup_range: {metric: seconds, low: 1.3, high: 8, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/streamed-video/baseline.db
      optimized_db: benchmarks/fixtures/streamed-video/optimized.db
      description_md: benchmarks/fixtures/streamed-video/description.md
    tests:
      - tests/comfyui/test_video_vae.py::test_wan_decodes_as_stock_untiled_at_any_tile_settings
    captures:
      - data/captured/seeded/wan-NinodesVAEDecode.pkl

  - id: look-ahead-video
    status: measured
    bottleneck_type: mixed
    technique: Streaming LTX's decoder, whose layers look one frame ahead
    description: Each layer gives its frames one later, and the residual waits for them, so no tile is blended.
    advice: For LTX-2, use ROCm VAE Decode in place of the tiled node.
    source_citation: rocm_ninodes/vae/families/ltx.py
    preconditions:
      - {metric: convolution_unfolds, op: "==", threshold: 1}
    failure_modes:
      - The last chunk of a clip also holds every frame that has waited.
    measured_speedup_range: {metric: peak_bytes, low: 1.3, high: 10, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/look-ahead-video/baseline.db
      optimized_db: benchmarks/fixtures/look-ahead-video/optimized.db
      description_md: benchmarks/fixtures/look-ahead-video/description.md
    tests:
      - tests/comfyui/test_video_families.py::test_decodes_as_stock_untiled_at_any_tile_chunk_batch_and_length

  - id: attended-video
    status: measured
    bottleneck_type: mixed
    technique: Streaming HunyuanVideo 1.5 on both sides of its one attention
    description: The clip is whole only at the latent's size, and no layer is unfolded whole.
    advice: For HunyuanVideo 1.5, use ROCm VAE Decode in place of the tiled node.
    source_citation: rocm_ninodes/vae/families/hunyuan.py
    preconditions:
      - {metric: convolution_unfolds, op: "==", threshold: 1}
    failure_modes:
      - The attention's work grows with the square of the clip's length.
    measured_speedup_range: {metric: peak_bytes, low: 1.3, high: 10, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/attended-video/baseline.db
      optimized_db: benchmarks/fixtures/attended-video/optimized.db
      description_md: benchmarks/fixtures/attended-video/description.md
    tests:
      - tests/comfyui/test_video_families.py::test_decodes_as_stock_untiled_at_any_tile_chunk_batch_and_length

  - id: streamed-filters
    status: measured
    bottleneck_type: memory_transfer
    technique: Winograd filters transformed in the cache
    description: A layer with more weights than picture transforms a piece of its filters just before it uses that piece.
    advice: On a CPU, the wide first layers of a video decoder gain too.
    source_citation: rocm_ninodes/vae/conv/heavy.py
    preconditions:
      - {metric: vae_in_fp32, op: "==", threshold: 1}
    failure_modes:
      - It is for a CPU only, and is chosen by the layer's sizes and not by a race.
    measured_speedup_range: {metric: seconds, low: 1.5, high: 6, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/streamed-filters/baseline.db
      optimized_db: benchmarks/fixtures/streamed-filters/optimized.db
      description_md: benchmarks/fixtures/streamed-filters/description.md
    tests:
      - tests/unit/test_engine.py::test_a_layer_with_more_weights_than_picture_reads_them_in_place

  - id: one-copy-load
    status: measured
    bottleneck_type: memory_transfer
    technique: Reading tensors in place
    description: >-
      ComfyUI builds the model from lazy tensors, and each is read straight into its weight, with no mapped file.
    advice: Load with the ROCm loaders. Stock holds the file's pages and the model at once.
    source_citation: rocm_ninodes/loading/lazy.py
    preconditions:
      - {metric: shares_host_memory, op: "==", threshold: 1}
    failure_modes:
      - A tensor that ComfyUI reshapes or splits before use is read whole first.
      - .ckpt files and DynamicVRAM use stock's reader.
    measured_speedup_range: {metric: peak_bytes, low: 1.8, high: 2.1, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/one-copy-load/baseline.db
      optimized_db: benchmarks/fixtures/one-copy-load/optimized.db
      description_md: benchmarks/fixtures/one-copy-load/description.md
    tests:
      - tests/comfyui/test_loaders.py::test_an_all_in_one_file_equals_stocks_and_nothing_outlives_the_load
    captures:
      - data/captured/seeded/flux-NinodesCheckpointLoaderSimple.pkl

  - id: prompt-reuse
    status: measured
    bottleneck_type: compute
    technique: WAN's text keys and values, made once
    description: Each block projects a prompt's distinct rows once for the whole run.
    advice: For WAN, sample with ROCm KSampler, or put ROCm Tune Model before another sampler.
    source_citation: rocm_ninodes/sampling/prompt.py
    preconditions:
      - {metric: repeated_row_share, op: ">=", threshold: 0.5}
    failure_modes:
      - It stands aside for hooks, LoRA schedules and patched layers.
      - It is a few percent of a whole step.
      - The kept rows take memory until the run ends, which is about 45 MB for WAN 1.3B and two 60-token prompts in fp32.
    measured_speedup_range: {metric: flops, low: 50, high: 200, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/prompt-reuse/baseline.db
      optimized_db: benchmarks/fixtures/prompt-reuse/optimized.db
      description_md: benchmarks/fixtures/prompt-reuse/description.md
    tests:
      - tests/comfyui/test_samplers.py::test_wan_does_its_prompt_work_once_and_leaves_no_hook
      - tests/comfyui/test_contract.py::test_a_sampler_capture_samples_to_its_recorded_latent

  - id: collapsed-padding
    status: measured
    bottleneck_type: compute
    technique: Equal keys as one key with a bias
    description: n equal keys weigh as much as one whose score is raised by log(n).
    advice: WAN's cross-attention can skip the prompt's padding in fp16 and fp32, but not in bf16.
    source_citation: rocm_ninodes/operations/attention/rewrites.py
    preconditions:
      - {metric: repeated_row_share, op: ">=", threshold: 0.5}
    failure_modes:
      - The bias is a mask, which slows flash and sage attention. The race then keeps stock.
      - bf16 rounds the bias too coarsely.
    measured_speedup_range: {metric: flops, low: 8, high: 8.5, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/collapsed-padding/baseline.db
      optimized_db: benchmarks/fixtures/collapsed-padding/optimized.db
      description_md: benchmarks/fixtures/collapsed-padding/description.md
    tests:
      - tests/unit/test_sampling.py::test_padding_is_collapsed_only_where_accurate_and_faster

  - id: shared-first-attention
    status: measured
    bottleneck_type: compute
    technique: One first self-attention for both passes
    description: The positive and the negative pass are equal until they first meet their prompts.
    advice: With cfg above 1, WAN's two passes share their first attention if memory lets ComfyUI batch them.
    source_citation: rocm_ninodes/sampling/prompt.py
    preconditions:
      - {metric: attention_tokens, op: ">=", threshold: 1}
    failure_modes:
      - It saves one block's self-attention only, and nothing when the passes are not batched.
    measured_speedup_range: {metric: flops, low: 1.9, high: 2, device: "AMD EPYC, 2 threads"}
    fixture_pair:
      baseline_db: benchmarks/fixtures/shared-first-attention/baseline.db
      optimized_db: benchmarks/fixtures/shared-first-attention/optimized.db
      description_md: benchmarks/fixtures/shared-first-attention/description.md
    tests:
      - tests/unit/test_sampling.py::test_equal_halves_of_a_batch_run_once

  - id: contiguous-heads
    status: reported
    bottleneck_type: memory_transfer
    technique: Contiguous q, k and v
    description: >-
      Each head's tokens are copied next to each other before a long attention, where that wins a race on the device.
    advice: >-
      Owners report much faster attention on long WAN clips with contiguous heads. Our samplers try it from 5,000
      tokens.
    source_citation: github.com/Comfy-Org/ComfyUI pull requests 15421 and 15425
    preconditions:
      - {metric: is_gfx1151, op: "==", threshold: 1}
      - {metric: attention_tokens, op: ">=", threshold: 5000}
    failure_modes:
      - It loses on short sequences, and on some other GPUs.
      - It holds a second copy of q, k and v.
    tests:
      - tests/unit/test_sampling.py::test_heads_are_made_contiguous_only_where_that_won

  - id: grouped-heads
    status: reported
    bottleneck_type: memory_transfer
    technique: Attention in groups of heads
    description: A few contiguous heads at a time, so that their keys and values stay in the 32 MB cache.
    advice: Our samplers race it on long sequences.
    source_citation: rocm_ninodes/operations/attention/rewrites.py
    preconditions:
      - {metric: is_gfx1151, op: "==", threshold: 1}
    failure_modes:
      - A group may be too small to fill the device. The race then keeps stock.
    tests:
      - tests/unit/test_sampling.py::test_heads_go_in_contiguous_groups_that_fit_the_cache

  - id: padded-linear
    status: reported
    bottleneck_type: memory_transfer
    technique: A gap of 128 bytes after each matrix row
    description: Rows that lie a multiple of 2,048 bytes apart collide in the caches, so they are copied apart.
    advice: Our samplers race it for each shape of linear layer, in both BLAS libraries.
    source_citation: rocm_ninodes/operations/linear/forms.py
    preconditions:
      - {metric: is_gfx1151, op: "==", threshold: 1}
    failure_modes:
      - The weight is copied for every call, which only many rows pay for. The race counts that.
    tests:
      - tests/unit/test_linear.py::test_a_padded_weight_gives_the_plain_result

  - id: fused-kernels
    status: needs_gpu
    bottleneck_type: memory_transfer
    technique: Triton kernels that fuse norm, SiLU, transforms and the residual
    description: >-
      Winograd transforms and statistics for fp32, and an implicit GEMM on WMMA for 16 bits.
    advice: Fused VAE kernels take part in the race. ROCM_NINODES_KERNELS=off keeps them out.
    source_citation: rocm_ninodes/kernels/ops; python -m benchmarks.counts
    preconditions:
      - {metric: has_kernels, op: "==", threshold: 1}
    failure_modes:
      - A compiler failure, a wrong result or a lost race leaves the eager path.
    tests:
      - tests/unit/test_kernels.py::test_in_the_interpreter

  - id: fused-attention
    status: needs_gpu
    bottleneck_type: compute
    technique: Exact attention in one pass on the matrix units
    description: >-
      Keys and values are packed once in the order that WMMA reads them. Scores, softmax and sums stay in registers, in
      fp32.
    advice: The ROCm samplers race a fused attention against ComfyUI's. `python -m rocm_ninodes selftest` times both.
    source_citation: rocm_ninodes/kernels/ops/attention.py; python -m rocm_ninodes bench attention wan-step
    preconditions:
      - {metric: has_kernels, op: "==", threshold: 1}
    failure_modes:
      - In fp32, with other head sizes than 64 and 128, or with a mask that differs by query, it stands aside.
      - A wrong result or a lost race leaves ComfyUI's attention.
    tests:
      - tests/simulated/test_attention.py::test_small_models_match_stock_through_the_interpreted_kernel

  - id: fused-linear
    status: needs_gpu
    bottleneck_type: compute
    technique: 16-bit linear layers on the matrix units, launched in bands of rows
    description: >-
      A band's rows stay in the cache while the weight passes. For a few rows, scaled fp8 is widened inside the kernel.
    advice: The ROCm samplers race a fused linear kernel against torch's. `python -m rocm_ninodes selftest` times both.
    source_citation: rocm_ninodes/kernels/ops/linear.py; python -m benchmarks.linear
    preconditions:
      - {metric: has_kernels, op: "==", threshold: 1}
    failure_modes:
      - In fp32, and for int8 weights, it stands aside.
      - A wrong result or a lost race leaves torch's product.
    tests:
      - tests/unit/test_linear.py::test_the_kernel_itself_in_the_interpreter

  - id: split-products
    status: needs_gpu
    bottleneck_type: compute
    technique: fp32 products as three fp16 ones
    description: Each operand becomes two fp16 halves, and the matrix units sum three products in fp32.
    advice: On this chip the exact decode can use the 16-bit matrix units. `python -m rocm_ninodes selftest` times it.
    source_citation: rocm_ninodes/device/halves.py; python -m benchmarks.counts
    preconditions:
      - {metric: is_gfx1151, op: "==", threshold: 1}
    failure_modes:
      - Without our kernels the halves go through memory, which costs most of the gain.
      - A torch or a library that lacks 16-bit products with fp32 results fails its check, and is left out.
    tests:
      - tests/unit/test_candidates.py::test_a_product_gives_the_plain_result

  - id: mixed-precision
    status: needs_gpu
    bottleneck_type: compute
    technique: fp16 operands with fp32 sums and an fp32 residual stream
    description: Operands are scaled by a power of two from their peak, so they cannot overflow.
    advice: For a faster decode that is a little coarser, set precision to mixed.
    source_citation: rocm_ninodes/operations/convolution/staged.py; python -m benchmarks.counts
    preconditions:
      - {metric: has_kernels, op: "==", threshold: 1}
    failure_modes:
      - It is not exact, so it is never the default.
      - On a CPU, or where fp32 wins the races, it gains nothing, and says so.
    tests:
      - tests/unit/test_candidates.py::test_a_huge_or_tiny_residual_stream_neither_overflows_nor_vanishes
