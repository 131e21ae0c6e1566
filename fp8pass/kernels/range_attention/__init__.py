"""Attention in which each query reads one range of keys, in the model's precision.

The query heads that share a key head also share its tiles. Their queries are numbered as rows, token by token: with G
heads in a group, row r is head r % G of token r // G. A tile of rows therefore spans few tokens, and little of it lies
beyond a causal diagonal. Each row's log-sum-exp is kept in that order, shaped (B, Hkv, S * G), in base 2.
"""
