"""The ops that replace dense linear layers: trained, frozen, or with adapters."""
