"""The gears stage: from a request and a dynamic graph to static graphs."""
