"""Step gears: a decoder whose cache grows, as a graph with a cache of fixed size."""
