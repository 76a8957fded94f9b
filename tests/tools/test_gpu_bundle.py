from importlib import metadata

from tools.gpu_bundle import versions_to_carry


def test_what_a_dependency_needs_travels_too_unless_the_machine_has_it():
    versions = versions_to_carry(["uvicorn>=0.35", "torch", "jinja2; python_version < '3.12'", "py_libnuma"])
    assert versions.keys() >= {"uvicorn", "h11", "py-libnuma"}
    assert versions.keys().isdisjoint({"torch", "sympy", "jinja2", "uvloop"})  # only an extra of uvicorn needs uvloop
    assert versions["h11"] == metadata.version("h11")
