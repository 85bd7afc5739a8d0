"""Models that run the real code through many sequences of events, without real processes or clocks."""
