from tests.fake_cuda import fake_cuda  # noqa: F401
