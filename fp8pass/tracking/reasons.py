"""Why a selected layer has not run in compiled code, and what to do about it."""

from __future__ import annotations

from fp8pass.layers.structure import Layer

UNREACHED = "never reached the backend: "
UNCALLED = "not called in the forward passes so far"
BREAK = (
    "it is in a frame that runs eagerly, after a graph break in a loop or a checkpoint or under "
    "torch.compiler.disable; find the break with TORCH_LOGS=graph_breaks"
)
OUTSIDE = f"it is outside the compiled code, or {BREAK}, or use fp8pass.compile_(model)"
BYPASSED = (
    "eager code uses its weight or its module's `forward` without calling the module; "
    "pass regional=False to compile that code too"
)
CHECKPOINTED = (
    "transformers' gradient checkpointing has a side effect that makes Dynamo run the block eagerly; "
    "use fp8pass.compile_(model, ...) instead of torch.compile"
)
OPAQUE = "its weight goes into an op that fp8pass does not rewrite; call it through F.linear, or exclude it"
NO_ATTENTION = (
    "No call of scaled_dot_product_attention was compiled, so attention keeps its precision. In transformers, pass "
    "attn_implementation='sdpa'; in diffusers, use the native attention backend."
)
RENAMED = "it was compiled outside this model first, under another name; pass model= to fp8_backend"
LIMIT = (
    "{} has used up Dynamo's recompile limit, so any new shape or block runs eagerly and without FP8; "
    "raise torch._dynamo.config.recompile_limit, make varying sizes dynamic, or give more blocks the same verdicts"
)
KEEPS_RECOMPILING = (
    "{} kept being compiled anew, so calls that match none of its versions now run eagerly, around compiled linears; "
    "TORCH_LOGS=recompiles shows the cause."
)

# Why padding is computed.
PADDING = "Padding was not skipped: {}."
NO_BLOCKS = "that needs a model whose repeated blocks are compiled one by one"
NO_MASK = "a block gets no boolean attention mask over its own positions, as those with attn_implementation='sdpa' do"
CACHE = "; if that is the KV cache's doing, pass use_cache=False"
MASK = "a query of the attention mask reaches padding, or keys that are not next to each other"
BROKEN_BLOCK = "a block does not run as one graph; find the break with TORCH_LOGS=graph_breaks"
HOOKED = "a block has a hook from register_backward_hook, or a hook is registered for all modules"
KEPT_ACTIVATION = "a hook inside a block keeps a tensor that has a gradient, so the block runs eagerly; detach it"
EAGER_CHECKPOINT = "a reentrant or selective checkpoint recomputes a block from outside; pass use_reentrant=False"
LOSS_READS_PADDING = "the loss has a gradient at padded positions"
LOSS_READ_SKIPPED = (
    "the last step's loss read padded positions that have no label, and their outputs had been skipped. They are "
    "computed from now on; pass skip_padding=False to compute them from the first step."
)


def stacked_experts(layer: Layer) -> str:
    """Only the expert classes that transformers has made switchable, which it marks, accept another implementation."""
    used = getattr(getattr(layer.module, "config", None), "_experts_implementation", None)
    switchable = hasattr(layer.module, "is_transposed") and used != "grouped_mm"
    remedy = "in transformers, pass experts_implementation='grouped_mm'" if switchable else "exclude it"
    return f"it is a 3-D stack of expert weights that no compiled F.grouped_mm reads; {remedy}"
