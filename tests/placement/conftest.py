import pytest

from tests.support import sizes, vllm_stand_in


@pytest.fixture
def has_vllm(monkeypatch):
    """A config that names vLLM loads only if it is installed."""
    vllm_stand_in.install(monkeypatch)


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """Configs without weights, by size. "7B reward" is a classifier of the 7B's shape."""
    root, found = tmp_path_factory.mktemp("sizes"), {}
    for name, architecture, shape in [
        ("0.5B", "qwen2", sizes.QWEN_05B),
        ("7B", "qwen2", sizes.QWEN_7B),
        ("8B", "qwen3", sizes.QWEN3_8B),
        ("70B", "llama", sizes.LLAMA_70B),
    ]:
        found[name] = str(sizes.config_only(root / name, architecture, **shape))
        reward = sizes.reward_config_only(root / f"{name}-reward", architecture, **shape)
        found[f"{name} reward"] = str(reward)
    return found
