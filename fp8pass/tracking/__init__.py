"""Run-time bookkeeping: each layer's name, the guards on shared code, and which layers have run."""
