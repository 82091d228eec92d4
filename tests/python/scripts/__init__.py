"""Programs that the tests start, and those that wrote the fixtures."""
