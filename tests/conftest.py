import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support.backends import TARGETS, selected

pytest.register_assert_rewrite("tests.support.accuracy")

# Shrinking would compile a program for every attempt.
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=12,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=100
)
settings.load_profile("seeded")


@pytest.fixture(params=TARGETS)
def backend(request):
    """Each back end, and the cpu one with each instruction set that this machine has."""
    with selected(request.param) as name:
        yield name


@pytest.fixture(params=["cpu", "xla"])
def backend_name(request):
    """For behaviour that an instruction set cannot change."""
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Each compiled program maps memory, and a process may hold only so many mappings."""
    yield
    jax.clear_caches()


def pytest_collection_modifyitems(items):
    """Runs a case on every back end in turn, while its reference and programs are cached."""
    places = {}

    def place(item):
        params = getattr(getattr(item, "callspec", None), "indices", {})
        others = tuple(repr(item.callspec.params[name]) for name in params if name != "backend")
        return places.setdefault((item.path, item.originalname, others), len(places))

    items.sort(key=place)
