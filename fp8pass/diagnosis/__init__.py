"""explain: what a recipe would do to a model's accuracy, speed and memory, before anything is changed."""

from fp8pass.diagnosis.explaining import explain

__all__ = ["explain"]
