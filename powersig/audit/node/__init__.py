"""From a node's recordings to a verdict on each of its GPUs, with their hours. Also fleets of nodes."""
