from afterword.testing import BackendConformance


class TestJsonl(BackendConformance):
    backend = "jsonl"
