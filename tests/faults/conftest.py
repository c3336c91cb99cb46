def pytest_addoption(parser):
    """pytest knows these only if the command names tests/faults."""
    parser.addoption("--long-campaign", action="store_true", help="inject over 200 faults")
    parser.addoption("--campaign-seed", type=int, default=0, help="of the faults")
    parser.addoption("--campaign-ranks", type=int, nargs="+", help="the sizes to resize among")
