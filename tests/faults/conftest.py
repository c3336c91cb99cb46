def pytest_addoption(parser):
    """pytest knows these only if the command names tests/faults."""
    parser.addoption("--campaign-seed", type=int, default=0, help="of the faults")
    parser.addoption("--campaign-ranks", type=int, nargs="+", help="the sizes to resize among")
